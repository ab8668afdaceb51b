"""GRPO beside TRL's trainer, which is given the completions that meshift sampled."""

import jax
import numpy as np
import pytest

from meshift.models.model import leaf_at
from tests.models.cases import CASES, MESHES
from tests.models.test_families import write_case
from tests.train import marks
from tests.train.pairs import with_tokenizer
from tests.train.rollouts import calls_in, job_in, records, run_steps, write_inputs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
STEPS = 3


def by_name(job, params):
    return {
        tensor.name.format(at): np.array(layer).reshape(tensor.stored_shape)
        for tensor in job.model.trained()
        for at, layer in enumerate(
            leaf_at(params, tensor) if tensor.stacked else [leaf_at(params, tensor)]
        )
    }


def count_from_the_prompt(module, given, named):
    """TRL counts its left padding as positions, which matters where those are absolute."""
    return given, named | {"position_ids": (named["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def train_with_trl(folder, job, first, calls):
    import datasets
    import peft
    import torch
    import trl

    own = job.settings

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            step = self.state.global_step
            prompts = [row["tokens"].tolist() for row in job.batches.records(step)]
            assert prompt_ids[:: own.generations] == prompts
            return [ids for call in calls if call[0] == step for ids in call[2]], None, None

    config = trl.GRPOConfig(
        str(folder / "trl"),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        shuffle_dataset=False,
        logging_steps=1,
        max_steps=STEPS,
        learning_rate=own.lr,
        adam_epsilon=own.eps,
        lr_scheduler_type="constant",
        max_grad_norm=own.clip,
        per_device_train_batch_size=own.rows_a_step,
        num_generations=own.generations,
        max_completion_length=own.max_new_tokens,
        temperature=own.temperature,
        beta=own.kl,
        router_aux_loss_coef=0.0,
        reward_weights=[1, -0.2],
    )
    adapters = own.lora and peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    data = datasets.Dataset.from_list(records())
    rewards = [marks.noted, marks.sometimes]
    trainer = Replaying(str(folder / "model"), rewards, config, data, peft_config=adapters)
    weights = {name.replace(".default", ""): x for name, x in trainer.model.named_parameters()}
    for name, value in first.items():
        weights[name].data.copy_(torch.from_numpy(value))
    if trainer.model.config.model_type == "ministral3":
        for model in (trainer.model, trainer.ref_model):
            model.base_model.register_forward_pre_hook(count_from_the_prompt, with_kwargs=True)
    trainer.train()
    return {name: weights[name].detach().numpy() for name in first}, trainer.state.log_history


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("fsdp=1", {"temperature": 0.7}),
        ("fsdp=2", {"kl": 0.5, "temperature": 1.3, "lora": 2, "accumulate": 2, "lr": 0.03}),
        pytest.param("data=3,tensor=2", {"kl": 0.5, "clip": 0.1}, marks=pytest.mark.longest),
    ],
)
def test_weights_and_metrics_are_trls(inputs, tmp_path, monkeypatch, mesh, settings):
    write_inputs(tmp_path, inputs / "llama")
    monkeypatch.setenv("MARKS_LOG", str(tmp_path / "calls"))
    rewards = ("tests.train.marks:noted", "tests.train.marks:sometimes:-0.2")
    job = job_in(tmp_path, reward=rewards, steps=STEPS, **settings)
    states, metrics = zip(*run_steps(job, mesh, STEPS), strict=True)
    first, last = (by_name(job, states[at]["params"]) for at in (0, -1))
    theirs, logs = train_with_trl(tmp_path, job, first, calls_in(tmp_path / "calls"))

    assert max(np.abs(last[name] - first[name]).max() for name in first) > 0.01
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=2e-5), last, theirs)
    names = ["loss", "reward", "reward_std", "rewards/noted/mean", "rewards/sometimes/mean"]
    names += ["frac_reward_zero_std", "completions/mean_length", "completions/clipped_ratio"]
    for ours, logged in zip(metrics[1:], logs, strict=False):
        for name in names + ["kl"] * ("kl" in settings):
            assert ours[name] == pytest.approx(logged[name], abs=1e-4), name


@pytest.mark.longest
@pytest.mark.parametrize("name", [name for name in CASES if "text_config" not in CASES[name]])
def test_each_family_moves_as_far_from_its_reference_as_in_trl(tmp_path, monkeypatch, name):
    # transformers picks this rope by the longest row of a batch, and not by each document.
    config = CASES[name] | ({"original_max_position_embeddings": 2} if name == "phi3" else {})
    write_inputs(tmp_path, with_tokenizer(write_case(tmp_path, config) / "today"))
    monkeypatch.setenv("MARKS_LOG", str(tmp_path / "calls"))
    settings = {"reward": ("tests.train.marks:noted", "tests.train.marks:sometimes:-0.2")}
    settings |= {"sample_mesh": "expert=3" if name in MESHES else "tensor=2", "lr": 3e-3}
    job = job_in(tmp_path, steps=STEPS, kl=0.5, router_aux_loss_coef=0, **settings)
    ours = [
        one["kl"] for _, one in run_steps(job, "fsdp=3" if name in MESHES else "fsdp=2", STEPS)[1:]
    ]
    _, logs = train_with_trl(tmp_path, job, {}, calls_in(tmp_path / "calls"))
    assert ours[1] > 1e-4
    assert ours == pytest.approx([one["kl"] for one in logs[:STEPS]], rel=5e-3, abs=1e-6)
