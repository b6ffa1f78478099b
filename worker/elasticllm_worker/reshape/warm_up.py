"""What a GPU's first reshape would set up holds the driver's lock, and so the steps, for 0.1 s."""

import logging

import numpy as np

from elasticllm.core.errors import ElasticLLMError
from elasticllm.rpc.chunks import TensorInfo
from elasticllm_worker.collectives import nccl
from elasticllm_worker.loading.model import LoadedModel
from elasticllm_worker.memory.store import widened
from elasticllm_worker.transfer.chunked import STREAMS
from elasticllm_worker.transfer.items import Slots, by_slot
from elasticllm_worker.transfer.pattern import LEAST_BUFFER_BYTES, write_pattern

logger = logging.getLogger(__name__)


def warm_up_reshapes(model: LoadedModel, *, in_pool: bool) -> None:
    """On any thread, while no graph is being captured."""
    if model.info.device != "cuda":
        return
    model.device.adopt_transfer_thread()
    buffers = [model.device.host_buffer() for _ in range(STREAMS)]
    buffers.clear()  # PyTorch keeps them
    blocks = model.store.memory.new_zeros(2, model.cache_plan.block_bytes)
    cache = by_slot(model.cache_plan, blocks, 0)
    info = TensorInfo("", model.cache_plan.kv_dtype, (2, *cache.shape[2:]))
    slots = Slots(info, widened(cache), model.device.upload(np.eye(2, dtype=np.int64)), 0)
    slots.read(0, buffer := model.store.memory.new_empty(info.size))
    slots.write(0, buffer)  # which loads the indexing kernels
    write_pattern(model.device, model.store.memory.new_empty(LEAST_BUFFER_BYTES), seed=0)
    if in_pool:  # NCCL's kernels would stay on the GPU while the model is parked.
        return
    try:
        nccl.load_kernels(model.device.torch)
    except (ElasticLLMError, OSError) as error:
        logger.warning("NCCL does not work here, so neither will a width above 1: %s", error)
