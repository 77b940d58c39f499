"""Writes a run as one ONNX file, which onnxruntime has been seen to run as PyTorch does."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from itertools import accumulate
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from drbench.core.spec import RunSpec
from drbench.errors import InputError
from drbench.inference.model import Network, TrainedModel
from drbench_datasets.files import remove_scratch_files, write_bytes
from drbench_datasets.images import resize
from drbench_datasets.prepare import draw_fundus
from drbench_datasets.protocols import sources_of
from drbench_methods import Estimator

if TYPE_CHECKING:
    import onnx


TOLERANCE = 1e-3
_OPSET = 18
_MOST_BYTES = 2**31 - 1  # protobuf's limit
_CROPS = {
    "enlarged": "masked to the fundus disc, cropped to it, padded to a square and resized to 512 px",
    "unenlarged": "masked to the fundus disc, cropped to it, padded to a square and reduced to at most 512 px",
    "uncropped": "none",
}


def require_exportable(spec: RunSpec) -> None:
    """Refuse an export for the reasons that are known before the model is loaded."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("`bench export` needs the onnx extra: pip install '.[onnx]' in drbench's folder.")
    if (step := spec.recipe.preprocess) != "none":
        raise _refusal(spec, f"it has preprocess={step}, which OpenCV applies before the resize and ONNX cannot hold")


def export(model: TrainedModel, file: Path) -> list[str]:
    """Write a model that is in float32 on the CPU, and return its outputs' names. A refusal writes nothing."""
    spec, graph = model.spec, _Graph(model.network).eval()
    require_exportable(spec)
    if isinstance(model.grader.method, Estimator):
        raise _refusal(spec, "it predicts outside PyTorch, which ONNX cannot hold")
    if (size := sum(tensor.nbytes for tensor in (*graph.parameters(), *graph.buffers()))) > _MOST_BYTES:
        raise _refusal(spec, f"its weights take {size / 1e9:.1f} GB, and one ONNX file holds 2.1 GB")
    rng, side = np.random.default_rng(0), spec.recipe.image_size
    images = torch.from_numpy(np.stack([resize(draw_fundus(grade, rng), side) for grade in (0, 2, 4)]))
    try:
        with torch.no_grad():
            model.network(images[:1], torch.zeros(1, dtype=torch.int64).as_subclass(_Unreadable))
            expected = dict(zip(("grade", "score", "probabilities"), graph(images), strict=False))
    except _KeysRead:
        reason = "it draws noise from each file's checksum, and an exported model sees only pixels"
        raise _refusal(spec, reason) from None
    try:
        with _quiet():
            content = _labelled(_translated(graph, images[:2], list(expected)), spec).SerializeToString()
            gap = _largest_gap(content, images, expected)
    except MemoryError:
        raise
    except Exception as error:  # torch, onnxscript and onnxruntime each have several kinds of their own
        raise _refusal(spec, f"its prediction has a step that ONNX cannot express ({_cause(error)})") from error
    if not gap <= TOLERANCE:
        raise _refusal(spec, f"onnxruntime's predictions differ from PyTorch's by {gap:.2g}")
    remove_scratch_files(file.parent)
    write_bytes(file, content)
    return list(expected)


class _Graph(nn.Module):
    """The network with the file's input and outputs."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        with _Rewrites() if torch.compiler.is_exporting() else nullcontext():
            prediction = self.network(image, torch.zeros(image.shape[0], dtype=torch.int64))
        numbers = (each.float() for each in (prediction.score, prediction.probabilities) if each is not None)
        return prediction.grade.long(), *numbers


class _KeysRead(Exception):
    pass


class _Unreadable(Tensor):
    """Keys that give away only their shape. A method that read the real ones would be exported with constants."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("__get__", "__len__", "size", "dim", "numel"):
            raise _KeysRead
        return super().__torch_function__(func, types, args, kwargs)


def _translated(graph: _Graph, images: Tensor, outputs: list[str]) -> "onnx.ModelProto":
    with torch.no_grad():
        program = torch.onnx.export(
            graph,
            (images,),
            input_names=["image"],
            output_names=outputs,
            dynamic_shapes={"image": {0: torch.export.Dim("N")}},
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    if not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param:  # the exporter settles for that in silence
        raise ValueError("it fixes the batch size, as len(x) does and x.shape[0] does not")
    return proto


def _labelled(proto: "onnx.ModelProto", spec: RunSpec) -> "onnx.ModelProto":
    from onnx.helper import set_model_props

    graph, about = proto.graph, spec.description
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    proto.doc_string = "Made by drbench, a research tool. Not for diagnosis."
    metadata = {
        "run_id": spec.run_id,
        "method": spec.method,
        "backbone": spec.backbone,
        "trained_on": ",".join(sources_of(spec.protocol, spec.dataset, spec.others)),
        "num_grades": str(about.num_grades),
        "crop": _CROPS[about.preparation or "enlarged"],
        "image_size": str(spec.recipe.image_size),
        "resize": "Pillow's bilinear, to a square, in RGB",
    }
    set_model_props(proto, metadata)
    return proto


def _largest_gap(content: bytes, images: Tensor, expected: dict[str, Tensor]) -> float:
    """How far onnxruntime's outputs are from PyTorch's, in batches of other sizes than the traced one."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    gaps = [
        np.abs(found - wanted[:count].numpy()).max()
        for count in (1, len(images))
        for found, wanted in zip(session.run(None, {"image": images[:count].numpy()}), expected.values(), strict=True)
    ]
    return float(np.max(gaps))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which reports on its own workings, and prints the whole graph when it fails."""
    earlier = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(earlier)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return shorten(str(error).strip().partition("\n")[0], 200) or type(error).__name__


def _refusal(spec: RunSpec, reason: str) -> InputError:
    return InputError(f"The run {spec.run_id} of {spec.method} cannot be exported: {reason}. Use `bench predict`.")


def _cumprod(values: Tensor, dim: int) -> Tensor:
    return torch.stack(list(accumulate(values.unbind(dim), torch.mul)), dim)


def _cdist(first: Tensor, second: Tensor, p: float = 2, compute_mode: str = "") -> Tensor:
    if p != 2:
        return torch.cdist(first, second, p)
    squares = (first * first).sum(-1, keepdim=True) + (second * second).sum(-1).unsqueeze(-2)
    return (squares - 2 * first @ second.mT).clamp(min=0).sqrt()


def _argsort(values: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    return values.sort(dim=dim, descending=descending).indices  # ONNX's own sort is always stable


def _where(*args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 3 and all(isinstance(each, Tensor) and each.dtype == torch.bool for each in args):
        condition, chosen, other = args
        return (condition & chosen) | (~condition & other)  # onnxruntime does not choose between booleans
    return torch.where(*args, **kwargs)


_REWRITES: dict[Callable[..., Any], Callable[..., Tensor]] = {
    torch.cumprod: _cumprod,
    Tensor.cumprod: _cumprod,
    torch.cdist: _cdist,
    torch.where: _where,
    torch.argsort: _argsort,
    Tensor.argsort: _argsort,
}


class _Rewrites(TorchFunctionMode):
    """Replaces the operations that PyTorch's exporter or onnxruntime lacks by those that they have."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REWRITES.get(func, func)(*args, **kwargs or {})
