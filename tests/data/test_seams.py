import functools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshift.data import seams, tokenize
from meshift.data.documents import Text
from meshift.data.encoder import load_encoder, tokenizer_json
from meshift.errors import InputError
from tests.data.tokenizing import END, FAMILIES, make_tokenizer, prose, whole

HARD = {
    "prose": prose(4000, seed=5),
    "one word": "ab" + "a" * 9001 + " the",
    "one number": "x " + "1234567" * 1500,
    "blank": "the" + " " * 5003 + "\n" * 3001 + "mesh",
    "periodic": "the " + "a " * 4001 + "a.a" * 2000,
    "no spaces": "東京は東京。🙂、" * 1200,
    "combining marks": "nai\u0308ve e\u0301" * 1200,
    "special tokens": f"the{END}mesh {END} a\n{END}" * 300,
}


@functools.cache
def encoder(family):
    return load_encoder(tokenizer_json(make_tokenizer(family)), END).encode


def in_pieces(documents, encode, block, lead):
    texts = [
        Text(text[at : at + block], at + block >= len(text), Path("corpus.txt"))
        for text in documents
        for at in range(0, len(text), block)
    ]
    results, runs = [[]], list(seams.encode_documents(texts, encode, lead=lead))
    for ids, last in runs:
        results[-1] += ids
        if last:
            results.append([])
    return results[:-1], len(runs)


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_give_the_tokens_of_the_whole(family):
    tokenizer = make_tokenizer(family)
    results, _ = in_pieces(HARD.values(), encoder(family), block=701, lead=96)
    for (name, text), result in zip(HARD.items(), results, strict=True):
        assert result == whole(tokenizer, text), name


@pytest.mark.parametrize("family", FAMILIES)
def test_prose_is_really_taken_apart(family):
    _, runs = in_pieces([HARD["prose"]], encoder(family), block=701, lead=96)
    assert runs > 10


@settings(max_examples=60)
@given(
    st.sampled_from(list(FAMILIES)),
    st.lists(st.tuples(st.text(" \na1'東.\u0301é", min_size=1, max_size=4), st.integers(1, 300))),
    st.integers(0, 99),
    st.integers(50, 900),
)
def test_any_mix_of_runs_and_prose_gives_the_tokens_of_the_whole(family, runs, seed, block):
    text = "".join(unit * times + prose(times % 40, seed) for unit, times in runs) + prose(9, seed)
    results, _ = in_pieces([text], encoder(family), block, lead=64)
    assert results == [whole(make_tokenizer(family), text)]


@pytest.mark.parametrize("family", ["gpt2", "llama2", "metaspace"])
def test_long_file_gives_the_tokens_of_the_whole(family, tmp_path):
    tokenizer, text = make_tokenizer(family), prose(30_000)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert tokenize(tmp_path / "a.txt", tokenizer).ids.tolist() == [*whole(tokenizer, text), 0]


def test_text_without_any_seam_is_refused_after_linear_work(monkeypatch):
    monkeypatch.setattr(seams, "LONGEST_UNCUT", 50_000)
    monkeypatch.setattr(seams, "_GROUP", 1000)
    seen = []

    def by_length(texts):
        seen.extend(texts)
        return [[len(text)] for text in texts]

    with pytest.raises(InputError, match=r"corpus\.txt has over 50,000 characters"):
        in_pieces(["a" * 1_000_000], by_length, block=500, lead=16)
    assert sum(map(len, seen)) < 4 * 50_000


@pytest.mark.slow
@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_real_tokenizers_on_shakespeare(model, shared_data):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path, corpus = hf_hub_download(model, "tokenizer.json"), shared_data / "tinyshakespeare.txt"
    tokens = tokenize(corpus, path, end_of_text=1)
    assert tokens.ids.tolist() == [*whole(Tokenizer.from_file(path), corpus.read_text()), 1]
    if "gpt2" in model:
        assert len(tokens) == 338_025 + 1
