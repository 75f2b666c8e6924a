"""Names the processor or GPUs that a model will run on."""

from loopl_actors.protocol.errors import ModelUnavailableError
from model_worker import llama


def describe_device(gpu_layers: int | None) -> str:
    """Raises `ModelUnavailableError` if layers are asked of a GPU that llama.cpp cannot use."""
    gpus = ", ".join(llama.gpus())
    if gpu_layers and not gpus:
        raise ModelUnavailableError(
            f"gpu_layers is {gpu_layers}, but llama-cpp-python was built for no GPU that it can "
            "find here; leave gpu_layers out to use the CPU, or check the GPU's driver and build "
            "for it as docs/models.md describes"
        )
    if gpu_layers == 0 or not gpus:
        return llama.cpu()
    return gpus if gpu_layers in (None, -1) else f"{gpus}, for up to {gpu_layers} layers"
