"""A request made with nothing but tritonclient."""

import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype


def plain_infer(server, protocol, model, **tensors):
    api = {"http": tritonclient.http, "grpc": tritonclient.grpc}[protocol]
    inputs = []
    for name, array in tensors.items():
        inputs.append(api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with api.InferenceServerClient(server.url(protocol)) as client:
        return client.infer(model, inputs)
