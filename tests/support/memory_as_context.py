"""A memory-as-context checkpoint, and its reference: a plain Llama fed by `inputs_embeds`."""

import shutil

import torch

from tests.support.families import assert_output, edit_config
from tests.support.reference import reference_model

PERSISTENT, LONG_TERM, CHANNELS = 19, 11, 128  # the memory rows fill more than a block
ROWS = PERSISTENT + 1


class MemoryModel:
    def __init__(self, plain, folder, *, bias=True):
        self.folder, self._llama = folder, reference_model(str(plain))
        torch.manual_seed(1)
        memory = self._memory = torch.nn.Module()
        memory.persistent_memory = torch.nn.Parameter(torch.randn(PERSISTENT, CHANNELS))
        memory.long_term_memory = torch.nn.Parameter(torch.randn(LONG_TERM, CHANNELS))
        memory.mac_query = torch.nn.Linear(CHANNELS, CHANNELS, bias=bias)
        # Large enough that each prompt retrieves a row of its own.
        torch.nn.init.normal_(memory.mac_query.weight, std=5)
        both = torch.nn.ModuleDict({"llama": self._llama, "mac_module": memory})
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(both.state_dict(prefix="model."), folder / "pytorch_model.bin")
        shutil.copy(plain / "config.json", folder)
        edit_config(folder, architectures=["TitanModel"], mac_module_config={"alpha": 0.1})

    @torch.no_grad()
    def logits(self, prompt, output):
        memory, rows = self._memory, self._llama.model.embed_tokens(torch.tensor(prompt + output))
        query = memory.mac_query(rows[: len(prompt)].mean(0))
        attention = (query @ memory.long_term_memory.T / CHANNELS**0.5).softmax(0)
        retrieved = attention @ memory.long_term_memory
        inputs = torch.cat((memory.persistent_memory, retrieved[None], rows))
        return self._llama(inputs_embeds=inputs[None]).logits[0, ROWS:]

    def assert_outputs(self, outputs):
        for output in outputs:
            assert_output(output, self.logits(output.request.prompt_token_ids, output.tokens))
