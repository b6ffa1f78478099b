"""What a GPU's first reshape would set up holds the driver's lock, and so the steps, for 0.1 s."""

import logging

from elasticllm.core.errors import ElasticLLMError
from elasticllm_worker.collectives import nccl
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.transfer.chunked import STREAMS

logger = logging.getLogger(__name__)


def warm_up_reshapes(model: LoadedModel) -> None:
    """On any thread, while no graph is being captured."""
    if model.info.device != "cuda":
        return
    model.device.adopt_transfer_thread()
    buffers = [model.device.host_buffer() for _ in range(STREAMS)]
    buffers.clear()  # PyTorch keeps them
    try:
        nccl.load_kernels(model.device.torch)
    except (ElasticLLMError, OSError) as error:
        logger.warning("NCCL does not work here, so neither will a width above 1: %s", error)
