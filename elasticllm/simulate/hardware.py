"""Profiles of a GPU and of the link between two: JSON files, which say what was measured."""

import json
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from elasticllm.core.errors import InvalidArgumentError, NotFoundError
from elasticllm.replay.results import describe_invalid

SHIPPED = Path(__file__).with_name("profiles")

Seconds = Annotated[float, Field(ge=0, le=1e4, strict=True)]
# A rate is for one second. Its lower bound catches gigabytes that were given in place of bytes.
Rate = Annotated[float, Field(ge=1e5, strict=True)]


class Profile(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid", frozen=True)
    KIND: ClassVar[str]

    format_version: Literal[1] = 1
    name: str = Field(pattern=r"^\P{Cc}+$")  # It is printed, so it has no control characters.
    source: str = ""  # where its figures come from
    measured: tuple[str, ...] = ()  # All keys that it does not name are assumed.

    @property
    def inputs(self) -> list[str]:
        labels = {*Profile.model_fields, "device", "dtype", "between_nodes"}
        return [key for key, value in self if key not in labels and value is not None]

    @property
    def assumed(self) -> list[str]:
        return [key for key in self.inputs if key not in self.measured]

    @model_validator(mode="after")
    def _check_measured(self) -> Self:
        if unknown := [key for key in self.measured if key not in self.inputs]:
            raise ValueError(f"measured names {unknown[0]!r}, which is none of the profile's keys")
        return self


class Gpu(Profile):
    """The keys are described in docs/simulate.md."""

    KIND = "gpu"

    device: Literal["cuda", "cpu"] = "cuda"
    dtype: Literal["float32", "float16", "bfloat16"] = "bfloat16"
    memory_bytes: int = Field(ge=2**20)
    product_s_per_gb: dict[Annotated[int, Field(ge=1)], Annotated[Seconds, Field(gt=0)]] = Field(
        min_length=2
    )
    kv_bytes_per_s: Rate
    attention_flops: Rate
    state_flops: Rate | None = None
    fp8_speedup: float | None = Field(default=None, ge=0.01, le=100, strict=True)
    four_bit_speedup: float | None = Field(default=None, ge=0.01, le=100, strict=True)
    quantized_s: Seconds | None = None
    layer_s: Seconds = 0
    activation_s: Seconds = 0
    request_s: Seconds = 0
    prompt_s: Seconds = 0
    client_s: Seconds = 0


class Link(Profile):
    KIND = "link"

    between_nodes: bool = False
    all_reduce_s: Seconds
    all_reduce_bytes_per_s: Rate
    copy_bytes_per_s: Rate
    prepare_s: Seconds
    pause_s: Seconds
    speed_while_copying: float = Field(ge=0.01, le=1, strict=True)


P = TypeVar("P", bound=Profile)


def shipped(kind: type[Profile]) -> list[str]:
    return sorted(path.name.split(".")[0] for path in SHIPPED.glob(f"*.{kind.KIND}.json"))


def read_profile(kind: type[P], name: str) -> P:
    """`name` is that of a shipped profile, or a file."""
    known = name.lower() in shipped(kind)
    path = SHIPPED / f"{name.lower()}.{kind.KIND}.json" if known else Path(name)
    try:
        return kind.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise NotFoundError(
            f"cannot read the {kind.KIND} profile {name}: {error.strerror}. Give a file, or one of "
            f"{', '.join(shipped(kind))}"
        ) from None
    except ValidationError as error:
        raise InvalidArgumentError(f"{path}: {describe_invalid(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path} is not JSON ({error})") from None
