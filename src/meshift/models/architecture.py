"""What a family of models must say about itself."""

import abc
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import jax
import pydantic

from meshift.models import multimodal
from meshift.models.kinds import Layer, Norm, by_kind
from meshift.models.layers import ACTIVATIONS, Params, Pass
from meshift.models.multimodal import Multimodal
from meshift.models.tensors import Tensor

Size = Annotated[int, pydantic.Field(gt=0, lt=2**31)]
Depth = Annotated[int, pydantic.Field(gt=0, le=10_000)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


def _known_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"is not one of {', '.join(ACTIVATIONS)}")
    return name


Activation = Annotated[str, pydantic.AfterValidator(_known_activation)]


# By `model_type`. A subclass of `Architecture` that names a `family` enters itself.
FAMILIES: dict[str, type["Architecture"]] = {}


# A host that joins imports every family, and validates none.
class Architecture(pydantic.BaseModel, abc.ABC, frozen=True, defer_build=True):
    """The part of a `config.json` that decides what a model computes.

    Fields have the file's names as aliases, and the defaults that transformers gives them.
    """

    family: ClassVar[str]
    hub_class: ClassVar[str]
    # Checkpoints saved from the model without its head lack this start of each name.
    prefix: ClassVar[str]
    # The module of a layer, after the prefix.
    layer_name: ClassVar[str]
    # Ends of the names of constants that some checkpoints store beside the parameters.
    buffers: ClassVar[tuple[str, ...]]
    # Parts of names that published checkpoints spell otherwise than transformers' modules.
    published_as: ClassVar[dict[str, str]] = {}
    # Whether they have a tensor for each expert, and not one for all.
    published_by_expert: ClassVar[bool] = True
    # Whether matrices are stored as `[inputs, outputs]`.
    inputs_first: ClassVar[bool] = False
    # Keys of the config that a validator reads, or that change nothing. Adds to those of the bases.
    other_fields: ClassVar[tuple[str, ...]] = ()
    # Entries of `auto_map` that name code which transformers has since taken in.
    adopted_code: ClassVar[tuple[str, ...]] = ()
    # The models of which this may be the text part.
    text_of: ClassVar[tuple[Multimodal, ...]] = ()

    vocab_size: Size
    width: Size
    layers: Depth
    heads: Size
    max_positions: Size
    tied: bool
    eos_token_id: int | tuple[int, ...] | None = None
    # The model of which this is the text part.
    part_of: pydantic.InstanceOf[Multimodal] | None = pydantic.Field(None, exclude=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if "family" in vars(cls):
            FAMILIES[cls.family] = cls

    @abc.abstractmethod
    def layer(self, at: int) -> Layer: ...

    @abc.abstractmethod
    def outer_tensors(self) -> Iterator[Tensor]:
        """Those outside the layers, but for the head. Their names start after the prefix."""

    @abc.abstractmethod
    def last_norm(self) -> Norm: ...

    @abc.abstractmethod
    def embed(self, params: Params, x: jax.Array, tokens: jax.Array, run: Pass) -> jax.Array:
        """The first layer's input, from the rows `x` of the embedding."""

    def shared(self, params: Params, x: jax.Array, tokens: jax.Array, run: Pass) -> dict[str, Any]:
        """The first `Site.shared`, from what `embed` gave. It has every entry that a layer sets."""
        return {}

    def before_head(self, params: Params, x: jax.Array) -> jax.Array:
        return self.last_norm()(params["norm"], x)

    def by_length(self, longest: float) -> list[tuple[int, "Architecture"]]:
        """The model's forms for documents up to `longest`, each with the least length that it has.

        A model whose tokens depend on the length of their document needs a cache for each form.
        """
        return [(0, self)]

    def published_name(self, name: str) -> str:
        for own, published in self.published_as.items():
            name = name.replace(own, published)
        return name

    def own_name(self, name: str) -> str:
        for own, published in self.published_as.items():
            name = name.replace(published, own)
        return name

    def passes_over(self, name: str) -> bool:
        """Whether a stored tensor of this name is one that transformers does not load either."""
        return name.endswith(self.buffers)

    @property
    def logit_cap(self) -> float | None:
        return None

    @property
    def balance_weight(self) -> float:
        """Of the term in the loss that evens out the use of experts."""
        return 0.0

    @property
    def has_experts(self) -> bool:
        return any(one.pieces for one in self.tensors())

    def described(self) -> dict[str, Any]:
        """All that decides the function of the weights, as JSON under the names in the file."""
        found = {"model_type": (self.part_of or self).family}
        if self.part_of:
            found["text_config.model_type"] = self.family
        for name, value in self.model_dump(mode="json", by_alias=True).items():
            if isinstance(value, dict):
                # transformers has read these under two names.
                name = "rope_scaling/rope_parameters" if name == "rope" else name
                found |= {f"{name}.{part}": one for part, one in value.items()}
            elif name != "eos_token_id":
                found[name] = value
        return found

    @property
    def name_prefix(self) -> str:
        return multimodal.PREFIX if self.part_of else self.prefix

    def kinds(self) -> Mapping[str, Mapping[int, Layer]]:
        """The layers of each kind, by their numbers."""
        return _kinds(self)

    def tensors(self) -> list[Tensor]:
        """Always in one order, which is part of the identity of stored runs."""
        body = list(self.outer_tensors())
        for kind, layers in self.kinds().items():
            for one in next(iter(layers.values())).tensors(self.width):
                stacked = replace(one, layers=tuple(layers))
                body.append(stacked.under(kind, self.layer_name).under("layers", ""))
        body = [one.under("", self.name_prefix.removesuffix(".")) for one in body]
        head = Tensor.table("head", "lm_head.weight", self.vocab_size, self.width)
        return body if self.tied else [*body, head]


@functools.lru_cache(maxsize=16)
def _kinds(config: Architecture) -> dict[str, dict[int, Layer]]:
    return by_kind(map(config.layer, range(config.layers)))
