"""Images a second from Lockstep's loader and from torchvision's DataLoader, in turns, on the same cores.

Both make shuffled, augmented and normalised float batches of 64. torchvision has a persistent worker a core,
and reads CIFAR-10 from memory, as its own CIFAR10 class does. The photos are 500 x 375 JPEG files of quality
90, tiled from enlarged CIFAR-10 images with some grain. Last comes Lockstep's peak memory over an epoch of
folders that decode to 2.5 and to 10 times its cache limit.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

HERE = Path(__file__).resolve().parent
PHOTOS, PHOTO_MIB = 1500, 500 * 375 * 3 / 2**20
Sample = tuple[Tensor, int]


class InMemory(Dataset[Sample]):
    def __init__(self, folder: Path, transform: Callable[[Image.Image], Tensor]) -> None:
        files = ImageFolder(folder, np.asarray)
        self.pixels, self.labels = np.stack([image for image, _ in files]), files.targets
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def recipe(crop: object) -> Callable[[Image.Image], Tensor]:
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize]
    composed: Callable[[Image.Image], Tensor] = transforms.Compose(steps)
    return composed


def make_photos(tiles: InMemory) -> list[Image.Image]:
    random = np.random.default_rng(0)
    photos = []
    for _ in range(50):
        grid = tiles.pixels[random.integers(len(tiles), size=(6, 8))].swapaxes(1, 2).reshape(192, 256, 3)
        enlarged = np.asarray(Image.fromarray(grid).resize((500, 375), Image.Resampling.BICUBIC))
        photos.append(
            Image.fromarray((enlarged + random.normal(0, 6, (375, 500, 1))).clip(0, 255).astype("B"))
        )
    return photos


def write_folder(root: Path, photos: list[Image.Image], count: int) -> Path:
    for split, size in (("train", count), ("val", 2)):
        for i in range(size):
            (root / split / str(i % 2)).mkdir(parents=True, exist_ok=True)
            photos[i % len(photos)].save(root / split / str(i % 2) / f"{i}.jpg", quality=90)
    return root


def torchvision_speed(loader: DataLoader[Sample]) -> float:
    start = time.perf_counter()
    return sum(len(labels) for _, labels in loader) / (time.perf_counter() - start)


def run(command: list[object]) -> tuple[dict[str, float], float]:
    """The program's result, and its peak memory in MiB."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        peak = 0.0
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
            peak = int(status.split()[0]) / 1024 if status else peak
            time.sleep(0.02)
        return json.loads(process.communicate()[0]), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds cifar10/ as image folders")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--program", default=HERE.parent / "build" / "bench" / "loader_speed")
    args = parser.parse_args()

    cifar = InMemory(args.data / "cifar10" / "train", recipe(transforms.RandomCrop(32, padding=4)))
    workers = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        photos = make_photos(cifar)
        many = write_folder(Path(scratch, "many"), photos, PHOTOS)
        few = write_folder(Path(scratch, "few"), photos, PHOTOS // 4)
        files = ImageFolder(many / "train", recipe(transforms.RandomResizedCrop(224)))
        print("| Images | Lockstep | torchvision | Ratio | Lockstep's start, s |\n" + "| --- " * 5 + "|")
        for name, samples, flags in (
            ("CIFAR-10", cifar, [args.data / "cifar10", 32, 4096]),
            ("Photos, streamed", files, [many, 224, 0]),
            ("Photos, cached", files, [many, 224, 4096]),
        ):
            loader = DataLoader(samples, 64, shuffle=True, num_workers=workers, persistent_workers=True)
            torchvision_speed(loader)
            rounds = [
                (run([args.program, *flags, 1])[0], torchvision_speed(loader)) for _ in range(args.rounds)
            ]
            ours, opening = (
                median(each[key] for each, _ in rounds) for key in ("images_per_second", "open_s")
            )
            ratio = median(each["images_per_second"] / peer for each, peer in rounds)
            theirs = median(peer for _, peer in rounds)
            print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ratio:.1f} | {opening:.2f} |", flush=True)
        limit = int(PHOTOS * PHOTO_MIB / 10)
        for folder, count in ((few, PHOTOS // 4), (many, PHOTOS)):
            peak = run([args.program, folder, 224, limit, 1])[1]
            print(f"{count * PHOTO_MIB:.0f} MiB of pixels, a limit of {limit} MiB: a peak of {peak:.0f} MiB")


if __name__ == "__main__":
    main()
