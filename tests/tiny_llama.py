"""Train a tiny Llama for a step, eagerly and then with Liger's kernels under `torch.compile`.

It is written for a GPU and knows nothing of the emulator. Run it with `workbench emulate`.
"""

import copy

import torch
import triton
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM


def train_a_step(model, forward, tokens):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = forward(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    return loss, {name: (x.grad, x.detach()) for name, x in model.named_parameters()}


torch.manual_seed(0)
# With a vocabulary wider than the hidden size, Liger's loss works in chunks. The Inductor of torch
# 2.13 then copies each later chunk with a read past the end of its buffer, which is found.
config = LlamaConfig(
    vocab_size=32,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)
eager = LlamaForCausalLM(config).cuda()
weights = copy.deepcopy(eager.state_dict())
tokens = torch.randint(config.vocab_size, (2, 12), device="cuda")
expected = train_a_step(eager, eager, tokens)

apply_liger_kernel_to_llama()
patched = LlamaForCausalLM(config).cuda()
patched.load_state_dict(weights)
kernels = set()
triton.knobs.runtime.launch_enter_hook.add(lambda launch: kernels.add(launch.get()["name"]))
actual = train_a_step(patched, torch.compile(patched), tokens)

torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
print(f"The step matches, with a loss of {actual[0]:.4f}. It launched:", *sorted(kernels), sep="\n")
