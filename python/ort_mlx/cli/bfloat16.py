"""NumPy has no bfloat16, so ONNX Runtime's Python interface takes and gives it only as raw values."""

import ctypes
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

DTYPE = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
ORT_TYPE = "tensor(bfloat16)"


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == DTYPE


def widened(array: Any) -> Any:
    return array.astype(np.float32) if array.dtype == DTYPE else array


def to_ort(array: Any) -> ort.OrtValue:
    array = np.asarray(array, order="C")
    if array.dtype != DTYPE:
        return ort.OrtValue.ortvalue_from_numpy(array)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), onnx.TensorProto.BFLOAT16)


def from_ort(value: ort.OrtValue) -> Any:
    if value.data_type() != ORT_TYPE:
        return value.numpy().copy()
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, DTYPE).reshape(value.shape())
