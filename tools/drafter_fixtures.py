#!/usr/bin/env python3
"""Write tiny models with drafters, and the drafts that PyTorch gives for them.

`qwen3.5` and its MTP block are trained on made-up sentences, so that its drafts are often right.
The others have seeded weights, whose drafts change with any mistake in how they are computed. Each
folder's `drafts.json` has a prompt, a completion, and the drafts after each token of that.

    export PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py
    tools/drafter_fixtures.py crates/quantmill/tests/fixtures
"""

import argparse
import importlib
import json
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers
from family_fixtures import GLM, GLM_LITE
from model_fixtures import convert
from published_fixtures import FULL, LINEAR, SLIDING, TEXT, Config, Tensors, layers, seed_weights
from transformers.modeling_layers import MtpLayer

COMPLETION, DRAFTS = 40, 3
# A token must lead the next by this much, so that rounding cannot change it.
MARGIN = 2e-3
STEPS, BATCH, LENGTH = 400, 6, 64
QWEN = TEXT | {
    **layers(LINEAR, FULL),
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
TRAINED = QWEN | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 64,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
MOE = QWEN | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
# What a published checkpoint calls the parts of transformers' MtpLayer.
MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}
GLM_NAMES = {"mtp_block": "", "post_norm": "shared_head.norm."}
WORDS = [
    ["the quick", "a sleepy", "one hungry", "my little"],
    ["fox", "badger", "otter", "heron", "rabbit"],
    ["follows", "watches", "ignores", "greets"],
    ["the farmer.", "an old miller.", "every stranger."],
]
PROMPT = "one hungry heron greets the farmer. a sleepy otter"
SEEDED_PROMPT = [(3 + at * at) % 47 for at in range(45)]


class NearTie(Exception):
    """The two likeliest tokens are too close."""


def likeliest(logits: torch.Tensor) -> int:
    best = logits.topk(2)
    if best.values[0] - best.values[1] < MARGIN:
        raise NearTie
    return int(best.indices[0])


def write_drafts(
    folder: Path, model: Any, prompt: list[int], draft: Callable[[list[int]], list[int]]
) -> None:
    """Without a model the completion is arbitrary: a seeded Gemma would only repeat one token."""
    tokens = list(prompt)
    drafts: list[list[int]] = []
    for step in range(COMPLETION):
        if model:
            tokens.append(likeliest(model(torch.tensor([tokens]), use_cache=False).logits[0, -1]))
        else:
            tokens.append(drafts[-1][0] if step % 3 == 2 else int(torch.randint(47, ())))
        drafts.append(draft(tokens))
    found = {"prompt": prompt, "completion": tokens[len(prompt) :], "drafts": drafts}
    (folder / "drafts.json").write_text(json.dumps(found) + "\n")


class WithMtp:
    """Qwen3.5 or GLM with its MTP block."""

    def __init__(self, config: Config) -> None:
        loaded = transformers.AutoConfig.for_model(**config)
        self.settings, self.is_qwen = config, "mtp_num_hidden_layers" in config
        self.target = transformers.AutoModelForCausalLM.from_config(
            loaded, attn_implementation="eager"
        )
        decoder = self.target.model
        self.mtp = MtpLayer(loaded, type(decoder.layers[1]), type(decoder.norm), layer_idx=1)
        self.both = torch.nn.ModuleList([self.target, self.mtp]).eval()
        self.both.config = loaded

    def hidden(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.target.model(tokens, use_cache=False).last_hidden_state

    def predict(self, following: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """The block's output for each hidden state, given the token that follows each."""
        batch, rows = following.shape
        positions = torch.arange(rows).expand(3, batch, rows)
        rotation = self.target.model.rotary_emb(hidden, positions if self.is_qwen else positions[0])
        mask = torch.full((rows, rows), -torch.inf).triu(1)[None, None]
        embedded = self.target.model.embed_tokens(following)
        return self.mtp(embedded, hidden, rotation, mask, positions[0], None)

    def draft(self, tokens: list[int]) -> list[int]:
        following, hidden = tokens[1:], self.hidden(torch.tensor([tokens[:-1]]))
        for _ in range(DRAFTS):
            last = self.predict(torch.tensor([following]), hidden)[:, -1:]
            following.append(likeliest(self.target.lm_head(last)[0, 0]))
            hidden = torch.cat([hidden, last], dim=1)
        return following[-DRAFTS:]

    def loss(self, tokens: torch.Tensor) -> torch.Tensor:
        """That of the next token, and of two drafts after it."""
        hidden, losses = self.hidden(tokens[:, :-1]), []
        for ahead in (1, 2, 3):
            logits, wanted = self.target.lm_head(hidden), tokens[:, ahead:]
            losses.append(torch.nn.functional.cross_entropy(logits.transpose(1, 2), wanted))
            if ahead < 3:
                hidden = self.predict(wanted[:, :-1], hidden[:, :-1])
        return torch.stack(losses).sum()

    def save(self, folder: Path) -> None:
        """Experts are separate but for those of Qwen's decoder, as in Qwen3.5-35B-A3B."""
        tensors: Tensors = dict(self.target.named_parameters()) if self.is_qwen else {}
        others, last = ({} if self.is_qwen else self.target.state_dict()), "model.layers.2."
        for name, weight in self.mtp.state_dict().items():
            part, _, rest = name.partition(".")
            if self.is_qwen:
                others[f"mtp.{MTP_NAMES[part]}.{rest}"] = weight
            else:
                others[last + GLM_NAMES.get(part, f"{part}.") + rest] = weight
        if not self.is_qwen:
            others[f"{last}embed_tokens.weight"] = self.target.model.embed_tokens.weight
            others[f"{last}shared_head.head.weight"] = self.target.lm_head.weight
        for name, weight in others.items():
            module, _, field = name.rpartition(".")
            if not module.endswith(".experts"):
                tensors[name] = weight
                continue
            parts = ["gate_proj", "up_proj"] if field == "gate_up_proj" else [field]
            for index, expert in enumerate(weight):
                for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                    tensors[f"{module}.{index}.{part}.weight"] = matrix
        save(folder, self.settings, tensors)


def save(folder: Path, config: Config, tensors: Tensors) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    rounded = {name: weight.bfloat16().contiguous() for name, weight in tensors.items()}
    safetensors.torch.save_file(rounded, folder / "model.safetensors", {"format": "pt"})
    (folder / "model.safetensors").chmod(0o644)


def write_trained(folder: Path, fixtures: Path) -> None:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(fixtures / "llama" / name, folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    rng = random.Random(0)
    text = " ".join(rng.choice(words) for _ in range(2000) for words in WORDS)
    corpus, model = torch.tensor(tokenizer.encode(text).ids), WithMtp(TRAINED)
    optimiser = torch.optim.AdamW(model.both.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
    with torch.enable_grad():
        for _ in range(STEPS):
            starts = torch.randint(len(corpus) - LENGTH, (BATCH, 1))
            optimiser.zero_grad()
            model.loss(corpus[starts + torch.arange(LENGTH)]).backward()
            torch.nn.utils.clip_grad_norm_(model.both.parameters(), 1.0)
            optimiser.step()
            schedule.step()
    for weight in model.both.parameters():
        weight.copy_(weight.bfloat16())
    write_drafts(folder, model.target, tokenizer.encode(PROMPT).ids, model.draft)
    model.save(folder)


def write_moe(folder: Path, _fixtures: Path) -> None:
    """llama.cpp's converter writes it in one file, and in two with the block apart."""
    model = WithMtp(MOE)
    seed_weights(model.both)
    write_drafts(folder, model.target, SEEDED_PROMPT, model.draft)
    model.save(folder)
    convert(folder, folder / "model.gguf")
    (folder / "apart").mkdir()
    convert(folder, folder / "apart/tiny-BF16.gguf", with_mtp=False)
    converter = importlib.import_module("conversion").get_model_class("Qwen3_5MoeForCausalLM")
    converter.mtp_only = True
    convert(folder, folder / "apart/mtp-tiny-BF16.gguf")
    converter.mtp_only = False


def write_glm(folder: Path, _fixtures: Path) -> None:
    config = GLM_LITE if folder.name.endswith("lite") else GLM
    model = WithMtp(config | {"num_nextn_predict_layers": 1})
    seed_weights(model.both)
    write_drafts(folder, model.target, SEEDED_PROMPT, model.draft)
    model.save(folder)
    convert(folder, folder / "model.gguf")


def write_assistant(folder: Path, fixtures: Path) -> None:
    """A drafter for the fixture of the same name."""
    outer = json.loads((fixtures / folder.name / "config.json").read_text())
    target = getattr(transformers, outer["architectures"][0]).from_pretrained(
        fixtures / folder.name, dtype=torch.float32, attn_implementation="eager"
    )
    text = outer["text_config"] | {
        **layers(SLIDING, FULL),
        "hidden_size": 64,
        "num_attention_heads": outer["text_config"]["num_key_value_heads"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
    }
    name = outer["architectures"][0].replace("ForConditionalGeneration", "AssistantForCausalLM")
    config = {
        "architectures": [name],
        "model_type": f"{outer['model_type']}_assistant",
        "backbone_hidden_size": outer["text_config"]["hidden_size"],
        "text_config": text,
    }
    loaded = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    assistant = transformers.AutoModelForCausalLM.from_config(loaded, attn_implementation="eager")
    seed_weights(assistant.eval())

    def draft(tokens: list[int]) -> list[int]:
        """As in vLLM, every draft looks from the last position that the target has computed."""
        known = torch.tensor([tokens[:-1]])
        result = target.model.language_model(known, use_cache=False, return_shared_kv_states=True)
        hidden, caches = result.last_hidden_state[:, -1:], dict(result.shared_kv_states)
        caches[SLIDING] = tuple(it[:, :, -text["sliding_window"] :] for it in caches[SLIDING])
        drafts = tokens[-1:]
        for _ in range(DRAFTS):
            embedded = target.get_input_embeddings()(torch.tensor([drafts[-1:]]))
            drafted = assistant(
                inputs_embeds=torch.cat([embedded, hidden], dim=-1),
                position_ids=torch.tensor([[len(tokens) - 2]]),
                shared_kv_states=caches,
            )
            drafts.append(likeliest(drafted.logits[0, 0]))
            hidden = drafted.last_hidden_state
        return drafts[1:]

    write_drafts(folder, None, SEEDED_PROMPT, draft)
    tensors = assistant.state_dict()
    del tensors["lm_head.weight"]
    save(folder, config, tensors)
    if folder.name == "gemma4-unified":
        convert(folder, folder / "mtp-model.gguf")


WRITERS = {
    "qwen3.5": write_trained,
    "qwen3.5-moe": write_moe,
    "glm4-moe": write_glm,
    "glm4-moe-lite": write_glm,
    "gemma4-small": write_assistant,
    "gemma4-unified": write_assistant,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fixtures", type=Path)
    parser.add_argument("names", nargs="*", default=WRITERS, help="the models [default: all]")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.names:
        folder = args.fixtures / "drafters" / name
        for seed in range(20):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            torch.manual_seed(seed)
            try:
                WRITERS[name](folder, args.fixtures)
                break
            except NearTie:
                print(f"{name} meets a near-tie with seed {seed}")
        else:
            raise RuntimeError(f"{name} meets a near-tie with every seed")


if __name__ == "__main__":
    main()
