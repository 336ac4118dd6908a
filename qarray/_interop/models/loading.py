"""`load_model`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..._base import notices
from ..files import api as files
from . import graph, network
from .layer import Layer
from .model import Model
from .onnx_model import OnnxModel


def load_model(
    path: files.FilePath, *, signature: str | None = None, operators: Mapping[str, Callable[..., Any]] | None = None
) -> Model:
    """A TFLite or ONNX network, to run with a runtime's own integers and to compare with them layer by layer.

    A warning names any layers that cannot be run, with the operator or attribute that is not known.

    Parameters
    ----------
    path : str or os.PathLike
        A TFLite file, or an ONNX file: in the QDQ or QOperator form, dynamically quantized, or float.
    signature : str, optional
        Of a TFLite file: the signature whose graph is read. By default the first graph is.
    operators : dict, optional
        Your own function for each operator of that name. It is called with the layer's inputs, and with its
        attributes as keywords, and gives the result or a tuple of them.

    Returns
    -------
    Model
        It prints as a table of its layers. Its ``rounding`` is by default ``"litert"`` for a TFLite file, and
        ``"onnxruntime"`` for an ONNX file.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> x, folder = np.float32([[1, 2], [3, 4]]), tempfile.TemporaryDirectory()
    >>> qa.quantize_model(lambda x: x @ np.float32([[1], [-1]]), [x]).save(pathlib.Path(folder.name, "a.onnx"))
    >>> model = qa.load_model(pathlib.Path(folder.name, "a.onnx"))
    >>> [layer.operator for layer in model.layers], np.round(model(x).dequantize().ravel(), 1)
    (['QuantizeLinear', 'Gemm'], array([-1., -1.], dtype=float32))
    >>> folder.cleanup()
    """
    operators = {} if operators is None else operators
    if not isinstance(operators, Mapping) or not all(isinstance(k, str) and callable(f) for k, f in operators.items()):
        raise TypeError(f"operators must be a dict of functions by the operators' names; got {operators!r:.80}")
    with files.model_source(path) as (source, is_onnx):
        if is_onnx and signature is not None:
            raise ValueError(f"an ONNX file has no signatures; got {signature!r}")
        if is_onnx:
            model: Model = OnnxModel(network.read(source), operators)
        else:
            read = graph.read(source, signature)
            model = Model(
                read.inputs, read.outputs, read.nodes, functools.partial(Layer, operators=operators), "litert"
            )
            model.signatures = read.signatures
    if faults := model._faults():
        notices.warn(f"in {source.path}, qarray cannot run {faults}. The other layers can be inspected and run.")
    return model
