"""Drafters for the tiny models, and a reference for their drafts."""

import copy
import functools
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from elasticllm_worker.kernels.noise import gumbel
from tests.support.families import save_family
from tests.support.forced_drafts import LOG
from tests.support.reference import TIE, reference_logits, reference_model

# Neither its heads nor their size are those of any tiny model.
ODD_HEADS = {
    "hidden_size": 72,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 12,
    "num_hidden_layers": 3,
}
MTP_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def speculating(method, model=None, **others):
    config = {"method": method, "model": model and str(model), "num_speculative_tokens": 3}
    return {"speculative_config": json.dumps(config | others)}


def save_draft_model(folder, **sizes):
    return save_family(folder, "llama", **ODD_HEADS | sizes)


def _decoder(folder):
    model = reference_model(str(folder)).model
    return getattr(model, "language_model", model)


@functools.cache
def _head(folder):
    """`transformers` has no MTP head, so this is put together from its model's own modules."""
    decoder, size = _decoder(folder), _decoder(folder).config.hidden_size
    head = torch.nn.Module()
    head.layers = torch.nn.ModuleList([copy.deepcopy(decoder.layers[1])])
    head.fc = torch.nn.Linear(2 * size, size, bias=False)
    for name in MTP_NORMS:
        setattr(head, name, copy.deepcopy(decoder.norm))
    generator = torch.Generator().manual_seed(1)
    for weight in head.requires_grad_(False).parameters():
        spread = 0.2 if weight.dim() == 1 else 1.5 * weight.shape[-1] ** -0.5
        weight.normal_(0, spread, generator=generator)
    return head


def add_mtp_head(folder):
    path = Path(folder, "model.safetensors")
    tensors = {f"mtp.{key}": value for key, value in _head(str(folder)).state_dict().items()}
    save_file({key: it.clone() for key, it in load_file(path).items()} | tensors, path)
    return folder


def save_drafter(folder, method):
    """Give the model in this folder a drafter of this kind, and return the options for it."""
    if method == "draft_model":
        config = json.loads(Path(folder, "config.json").read_text())
        size = config.get("text_config", config)["vocab_size"]
        return speculating(method, save_draft_model(Path(folder, "draft"), vocab_size=size))
    if method == "mtp":
        add_mtp_head(folder)
    return speculating(method)


@torch.no_grad()
def mtp_logits(folder, tokens, drafts):
    """Return the head's logits for each draft, given the drafts before it."""
    decoder, head = _decoder(folder), _head(str(folder))
    hidden, rows = decoder(torch.tensor([tokens[:-1]])).last_hidden_state, []
    for count in range(len(drafts)):
        embedded = decoder.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
        pair = head.pre_fc_norm_embedding(embedded), head.pre_fc_norm_hidden(hidden)
        x, length = head.fc(torch.cat(pair, -1)), hidden.shape[1]
        axes = (3,) if hasattr(decoder.rotary_emb, "mrope_section") else ()  # Images have three.
        turns = decoder.rotary_emb(x, torch.arange(length).expand(*axes, 1, -1))
        causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
        last = head.norm(head.layers[0](x, position_embeddings=turns, attention_mask=causal))[
            :, -1:
        ]
        hidden = torch.cat((hidden, last), 1)
        rows.append(reference_model(str(folder)).lm_head(last)[0, 0])
    return torch.stack(rows)


def draft_model_logits(folder, tokens, drafts):
    return reference_logits(folder, tokens + drafts[:-1])[-len(drafts) :]


def assert_drawn(logits, params, tokens, drafts):
    """Each draft must be what the request's own noise draws from these logits, or tie with it."""
    for position, (row, draft) in enumerate(zip(logits.numpy(), drafts, strict=True), len(tokens)):
        scores = row.copy()
        for token, bias in (params.logit_bias or {}).items():
            scores[token] += bias
        if params.temperature:
            noise = gumbel(params.seed, position, np.arange(len(scores), dtype=np.uint32))
            scores = scores / params.temperature + noise
        assert scores.max() - scores[draft] <= TIE, f"the draft at {position} is not the drafter's"


def read_log(path):
    """Return the request, its tokens and its drafts, for each time that it had any."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def logprob_errors(folder, output):
    """Return the reference's logits for each output token, and how far its logprob is off."""
    prompt = output.request.prompt_token_ids
    rows = reference_logits(folder, prompt + output.tokens)[len(prompt) - 1 : -1]
    expected = rows.log_softmax(-1)[range(len(rows)), output.tokens]
    return rows, (torch.tensor([entry.logprob for entry in output.logprobs]) - expected).abs()


def assert_like_references(folder, method, outputs, every=1):
    """Compare all answers with the model's reference, and logged drafts with the drafter's."""
    for output in outputs:
        params = output.request.params
        assert len(output.tokens) == params.max_tokens
        rows, errors = logprob_errors(folder, output)
        assert errors.max() <= TIE
        assert_drawn(rows, params, output.request.prompt_token_ids, output.tokens)
    references = {
        "mtp": functools.partial(mtp_logits, folder),
        "draft_model": functools.partial(draft_model_logits, folder / "draft"),
    }
    params = {output.request.request_id: output.request.params for output in outputs}
    for name, tokens, drafts in read_log(folder / LOG)[::every] if method in references else ():
        assert_drawn(references[method](tokens, drafts), params[name], tokens, drafts)
