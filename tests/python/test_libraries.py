"""Models of other libraries, on two ranks, against one process of plain PyTorch.

They are small and random. LOCKSTEP_PRETRAINED=1 downloads the real ones instead.
"""

import copy
import os

import lockstep
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.forked import noise, on_ranks
from transformers import GPT2Config, GPT2LMHeadModel

PRETRAINED = bool(os.environ.get("LOCKSTEP_PRETRAINED"))


def assert_trains_as_pytorch(model, loss_fn, batches, own_share, **options):
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), 1e-3, momentum=0.9)
    step = lockstep.TrainStep(
        model, lockstep.optim.SGD(model.parameters(), 1e-3, momentum=0.9), loss_fn, replay=True, **options
    )
    for inputs, targets in batches:
        optimizer.zero_grad()
        expected = loss_fn(twin(**inputs) if isinstance(inputs, dict) else twin(inputs), targets)
        expected.backward()
        optimizer.step()
        loss = step(*own_share(inputs, targets))
        torch.distributed.all_reduce(loss)
        torch.testing.assert_close(loss / 2, expected.detach(), rtol=1e-3, atol=0)
    assert step.replay_status.eager == 0
    lockstep.save(model, "model.safetensors")
    torch.testing.assert_close(load_file("model.safetensors"), twin.state_dict(), rtol=1e-3, atol=1e-4)


@on_ranks(2)
def test_a_timm_model(rank, size):
    torch.manual_seed(0)
    model = timm.create_model(
        "resnet18.a1_in1k" if PRETRAINED else "test_efficientnet", PRETRAINED, num_classes=5
    )
    batches = [(noise(seed, 8, 3, 32, 32), noise(seed, 8, 5).argmax(1)) for seed in range(4)]
    # With fixed statistics, batch norm does not depend on how the batch is divided.
    assert_trains_as_pytorch(
        model.eval(), F.cross_entropy, batches, lambda x, y: (x[rank::size], y[rank::size])
    )


@on_ranks(2)
def test_a_hugging_face_model_whole_and_sharded(rank, size):
    def own_share(inputs, _):
        return {name: tensor[rank::size] for name, tensor in inputs.items()}, None

    tokens = [noise(seed, 4, 12, 50).argmax(2) for seed in range(3)]
    batches = [({"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x}, None) for x in tokens]
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    for shard in ("optimizer", "full"):
        torch.manual_seed(0)
        if PRETRAINED:
            model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", **no_dropout).train()
        else:
            model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, **no_dropout))
        assert_trains_as_pytorch(model, lambda outputs, _: outputs.loss, batches, own_share, shard=shard)
