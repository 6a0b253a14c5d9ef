"""The engine of one Triton model instance, set up from its config's `parameters`."""

from pathlib import Path

from embedding_backend.errors import InputError
from embedding_backend.resources import cpu_limit
from serving.engine import Engine


class Instance:
    def __init__(self, args: dict[str, str], parameters: dict[str, str], instances: int) -> None:
        on_gpu = args["model_instance_kind"] == "GPU"
        self.engine = Engine.load(
            Path(args["model_repository"], args["model_version"]),
            device=f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu",
            cache=parameters.get("cache"),
            threads=whole_parameter(parameters, "threads", max(1, cpu_limit() // instances)),
        )

    def close(self) -> None:
        pass


def whole_parameter(parameters: dict[str, str], key: str, default: int) -> int:
    text = parameters.get(key, str(default))
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"the parameter {key} must be a whole number above 0, not {text!r}")
    return int(text)
