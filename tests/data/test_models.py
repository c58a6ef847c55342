"""The ResNets and GPT, `--pretrained`, `lockstep eval` and `lockstep predict`, with PyTorch as the judge."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from support.fashion import FASHION
from torchvision import transforms
from torchvision.datasets import ImageFolder

sys.path.append(str(Path(__file__).parents[2] / "bench" / "peers"))
from workloads import WORKLOADS, Gpt, next_token_loss, resnet

RECIPE = WORKLOADS["resnet18"]
TIMM = "timm/resnet18.a1_in1k"
SMALL = transforms.Compose([transforms.ToTensor(), transforms.Normalize(RECIPE.mean, RECIPE.std)])
PHOTO = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)


@pytest.fixture(scope="module")
def clothes(tmp_path_factory):
    """Fashion-MNIST's bags and trousers as a user's folder: 37 images, and none set aside for validation."""
    root = tmp_path_factory.mktemp("clothes")
    with gzip.open(FASHION / "t10k-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(16 + 400 * 784), np.uint8, offset=16).reshape(-1, 28, 28)
    labels = np.frombuffer(gzip.decompress((FASHION / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8)
    for name, label, count in (("bag", 8, 20), ("pantalón", 1, 17)):
        (root / name).mkdir()
        for i, pixels in enumerate(images[labels[8:408] == label][:count]):
            Image.fromarray(pixels).save(root / name / f"{i}.png")
    return root


@pytest.fixture
def lockstep(jobs):
    def run(flags, *more, **options):
        """The lines of JSON that the command prints, and all its output."""
        output = jobs.start(jobs.command, *flags.split(), *more, "--json", **options).succeeds()
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")], output

    return run


def logits_of(prediction):
    return torch.tensor([each["logit"] for each in sorted(prediction["top"], key=lambda each: each["label"])])


def photo_and_input(clothes, tmp_path):
    """A photo that needs no resizing, so that both sides get the same pixels."""
    planes = [Image.open(clothes / "bag" / f"{i}.png").resize((300, 256)) for i in range(3)]
    photo = Image.merge("RGB", planes)
    photo.save(tmp_path / "photo.png")
    return tmp_path / "photo.png", PHOTO(transforms.CenterCrop(224)(photo))[None]


@pytest.mark.parametrize("depth", [34, 50])
def test_a_resnet_gives_torchvisions_logits(lockstep, clothes, tmp_path, depth):
    photo, inputs = photo_and_input(clothes, tmp_path)
    torch.manual_seed(0)
    twin = resnet(depth, 7).eval()
    state = {f"module.{name}": value for name, value in twin.state_dict().items() if "tracked" not in name}
    save_file(state, tmp_path / "twin.safetensors")
    [prediction], _ = lockstep(f"predict resnet{depth} --weights twin.safetensors --top 7", photo)
    expected = twin(inputs)[0].detach()
    torch.testing.assert_close(logits_of(prediction), expected, rtol=0, atol=1e-4 * expected.abs().max())


def test_resnet18_from_the_hub_gives_timms_logits(jobs, lockstep, clothes, tmp_path, request):
    photo, inputs = photo_and_input(clothes, tmp_path)
    cache = request.config.cache.mkdir("downloads")
    fetch = jobs.start(
        jobs.command, "predict", "resnet18", "--weights", TIMM, photo, env={"LOCKSTEP_CACHE": cache}
    )
    if fetch.wait() != 0 and ("cannot download" in fetch.output or "without libcurl" in fetch.output):
        pytest.skip("the hub cannot be reached")
    import timm

    twin = timm.create_model("resnet18").eval()
    twin.load_state_dict(load_file(cache / "hub" / TIMM / "model.safetensors"))
    [prediction], _ = lockstep(
        f"predict resnet18 --weights {TIMM} --top 1000", photo, env={"LOCKSTEP_CACHE": cache}
    )
    torch.testing.assert_close(logits_of(prediction), twin(inputs)[0].detach(), rtol=0, atol=1e-4)


def test_fine_tunes_a_folder_and_then_needs_only_the_weights(jobs, lockstep, clothes, tmp_path):
    torch.manual_seed(0)
    start = resnet(18, 1000).state_dict()
    save_file(start, tmp_path / "start.safetensors")
    # 34 training images leave each rank one for the last step.
    flags = "train resnet18 --pretrained start.safetensors --epochs 1 --nproc 2 --batch-size 8 --lr 1e-5"
    [epoch], output = lockstep(flags, "--out=out", "--data", clothes)
    assert "head of 1000 classes with a new one of 2" in output and "3 for validation held out" in output
    assert "only 3 steps" in output
    twin = resnet(18, 2).eval()
    twin.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    assert 0 < (twin.layer3[0].conv1.weight - start["layer3.0.conv1.weight"]).abs().max() < 1e-4

    [held_out], _ = lockstep("eval --weights out --nproc 2 --data", clothes)
    assert held_out == pytest.approx({key: epoch[key] for key in held_out}, rel=1e-4)
    files = ImageFolder(clothes, SMALL)
    expected = twin(torch.stack([image for image, _ in files])).detach()
    predictions, _ = lockstep("predict --weights out", *(path for path, _ in files.samples))
    torch.testing.assert_close(
        torch.stack([logits_of(each) for each in predictions]), expected, rtol=0, atol=1e-4
    )
    assert [each["class"] for each in predictions] == [files.classes[i] for i in expected.argmax(1)]

    # Alone in a folder, the second class keeps its label.
    (tmp_path / "other").mkdir()
    (tmp_path / "other/pantalón").symlink_to(clothes / "pantalón")
    [other], _ = lockstep("eval resnet18 --weights out/best.safetensors --data other")
    assert other["valid_samples"] == 17
    assert other["valid_loss"] == pytest.approx(-expected[20:].log_softmax(1)[:, 1].mean().item(), rel=1e-3)

    for flags, message in (
        ("eval resnet34 --weights out", 'holds a "resnet18"'),
        (f"eval resnet18 --weights start.safetensors --data {clothes}", "2 classes, but the model has 1000"),
        ("predict --weights start.safetensors x.png", "does not say which model"),
        ("predict --weights out out/metrics.jsonl", "metrics.jsonl: it is neither JPEG nor PNG"),
        (f"train resnet34 --pretrained out --data {clothes}", "does not fit the model"),
        ("train toy --device cuda:99", "rank 0 cannot use the device cuda:99"),
    ):
        assert message in jobs.start(jobs.command, *flags.split()).fails(2)


def test_a_user_works_within_the_folder_of_images(jobs, lockstep, clothes, tmp_path):
    assert "put the images of each class in a folder" in jobs.start(
        jobs.command, "train", "mnist-mlp", "--data", clothes / "bag"
    ).fails(2)
    shutil.copytree(clothes, tmp_path, dirs_exist_ok=True)
    lockstep("train mnist-mlp --data . --epochs 1")
    [epoch], output = lockstep("train mnist-mlp --data . --epochs 2 --resume")
    assert epoch["epoch"] == 2 and "The classes are bag, pantalón\nNot using the folders runs\n" in output
    predictions, _ = lockstep("predict --weights runs/mnist-mlp-1 .")
    assert [each["file"] for each in predictions] == sorted(
        f"./{path.relative_to(clothes)}" for path in clothes.rglob("*.png")
    )


def test_resnet18_takes_the_steps_of_its_twin(lockstep, clothes, tmp_path):
    (tmp_path / "data").mkdir()
    for split in ("train", "val"):
        (tmp_path / "data" / split).symlink_to(clothes)
    torch.manual_seed(0)
    twin = resnet(18, 2)
    save_file(twin.state_dict(), tmp_path / "start.safetensors")
    epochs, _ = lockstep(
        "train resnet18 --data data --pretrained start.safetensors --epochs 2 --no-augment --lr 1e-5"
    )
    inputs, targets = torch.utils.data.default_collate(list(ImageFolder(clothes, SMALL)))
    optimizer = RECIPE.optimizer(twin.parameters(), lr=1e-5)
    for epoch in epochs:
        optimizer.zero_grad()
        (loss := F.cross_entropy(twin.train()(inputs), targets)).backward()
        optimizer.step()
        expected = loss.item(), F.cross_entropy(twin.eval()(inputs), targets).item()
        assert (epoch["train_loss"], epoch["valid_loss"]) == pytest.approx(expected, rel=5e-3)
    assert epochs[1]["train_loss"] < 0.9 * epochs[0]["train_loss"]


def test_gpt_learns_a_files_bytes_and_scores_as_its_twin(jobs, lockstep, tmp_path):
    text = "\ufeff".encode() + "Ein Bär läuft.\r\n".encode() * 60
    (tmp_path / "text.txt").write_bytes(text)
    epochs, _ = lockstep("train gpt --data text.txt --epochs 2 --batch-size 2 --nproc 2 --out out")
    assert epochs[1]["valid_loss"] < epochs[0]["valid_loss"] < np.log(256)
    twin = Gpt(256).eval()
    twin.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    last = torch.tensor([list(text[7 * 128 + 1 :][:129])])
    expected = next_token_loss(twin(last[:, :-1]), last[:, 1:]).item()
    [score], _ = lockstep("eval --weights out --data text.txt")
    assert (epochs[1]["valid_loss"], score["valid_loss"]) == pytest.approx((expected, expected), rel=1e-4)
    (tmp_path / "short.txt").write_text("hello")
    assert "has 5 bytes" in jobs.start(jobs.command, "train", "gpt", "--data=short.txt").fails(2)
