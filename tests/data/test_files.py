"""What the library reads from users' files and from servers, with PIL and torchvision as the judges."""

import gzip
import hashlib
import io
import os
import struct
import tarfile
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.numpy import save
from torchvision.transforms import functional as vision


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def put(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or picture(8, 8, zlib.crc32(path.name.encode()))).save(path, **options)
    return path


def turned(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return {"exif": exif}


@pytest.fixture
def root(tmp_path):
    for name in ("train/a/1.png", "train/b/2.png", "val/a/3.png"):
        put(tmp_path / "data" / name)
    return tmp_path / "data"


@pytest.fixture
def probe(build, jobs, tmp_path):
    class Probe:
        program = build / "tests" / "data_probe"

        def command(self, folder, resize=0, size=0, cache=1 << 30):
            return self.program, "open", folder, "seen", resize, size, cache

        def result(self, rank=0):
            with safe_open(tmp_path / f"seen{rank}", "np") as file:
                return {**file.metadata(), **{name: file.get_tensor(name) for name in file.keys()}}  # noqa: SIM118

        def run(self, *arguments, **options):
            return jobs.start(*self.command(*arguments, **options))

        def read(self, *arguments, **options):
            self.run(*arguments, **options).succeeds()
            return self.result()

        def refusal(self, *arguments, **options):
            [line] = self.run(*arguments, **options).fails(2).splitlines()
            return line

    return Probe()


def test_every_kind_of_image_is_read_as_pil_shows_it_cached_or_streamed(probe, root):
    photo = picture(150, 101)
    kinds = {
        "plain.JPG": (photo, {}),
        "full colour.jpeg": (photo, {"subsampling": 0}),
        "half colour.jpeg": (photo, {"subsampling": 1}),
        "progressive.jpg": (photo, {"progressive": True}),
        "grey.jpg": (photo.convert("L"), {}),
        "cmyk.jpg": (Image.merge("CMYK", [*photo.split(), photo.convert("L")]), {}),
        "猫 é.PNG": (photo, {}),
        "really png.jpg": (photo, {"format": "png"}),
        "grey.png": (photo.convert("L"), {}),
        "grey alpha.png": (photo.convert("LA"), {}),
        "bits.png": (photo.convert("1"), {}),
        "palette.png": (photo.quantize(13), {"transparency": 3}),
        "alpha.png": (Image.merge("RGBA", [*photo.split(), photo.convert("L")]), {}),
        "deep.png": (Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257), {}),
        "dot.png": (picture(1, 1), {}),
        "sliver.jpg": (picture(3, 400), {}),
        "turned.png": (photo, turned(6)),
        "z large.jpg": (picture(2000, 1500), turned(8)),
        **{f"turned {n}.jpg": (photo, turned(n)) for n in range(1, 9)},
    }
    for name, (image, options) in kinds.items():
        for split in ("train", "val"):
            put(root / split / "b" / name, image, **options)
    cached, streamed = probe.read(root, 56, 48), probe.read(root, 56, 48, cache=0)
    assert (cached["streamed"], streamed["streamed"]) == ("false", "true")
    for split in ("train", "valid"):
        np.testing.assert_array_equal(streamed[split], cached[split])
    for name, ours in zip(sorted(kinds), cached["valid"][1:], strict=True):
        image = photo.convert("L") if name == "deep.png" else Image.open(root / "val" / "b" / name)
        expected = vision.center_crop(vision.resize(ImageOps.exif_transpose(image).convert("RGB"), 56), 48)
        assert np.abs(ours - np.asarray(expected, int)).max() <= (6 if "large" in name else 1), name


def test_finds_classes_among_litter_links_and_nested_folders(probe, root, tmp_path):
    for name in (".DS_Store", "a/._1.png", "a/Thumbs.db", "a/notes.txt", "b/clip.HEIC", "loose.jpg"):
        (root / "train" / name).write_bytes(b"litter")
    put(root / "train" / ".ipynb_checkpoints" / "1.png")
    put(root / "train" / "a" / "2019" / "june" / "4.png")
    (root / "train" / "ü").symlink_to(put(tmp_path / "elsewhere" / "5.png").parent)
    (root / "val" / "a").rename(root / "val" / "ü")
    (root / "val" / "b").mkdir()
    (root / "train").rename(root / "seg_Train")
    seen = probe.read(root)
    assert seen["class_names"] == "a/b/ü"
    assert (seen["train_labels"].tolist(), seen["valid_labels"].tolist()) == ([0, 0, 1, 2], [2])
    assert "clip.HEIC" in seen["notes"] and "loose.jpg" in seen["notes"]


def test_holds_out_a_tenth_of_each_class_when_there_is_no_validation_folder(probe, tmp_path):
    for name, count in (("bus", 1), ("car", 41), ("train", 3)):
        for i in range(count):
            put(tmp_path / "flat" / name / f"{name}{i}.png")
    seen = probe.read(tmp_path / "flat")
    assert seen["valid_labels"].tolist() == [1, 1, 1, 1, 2] and "held out" in seen["notes"]
    assert len({image.tobytes() for image in [*seen["train"], *seen["valid"]]}) == 45
    (tmp_path / "flat").rename(tmp_path / "moved")
    assert probe.read(tmp_path / "moved")["fingerprint"] == seen["fingerprint"]
    put(tmp_path / "moved" / "bus" / "new.png")
    assert probe.read(tmp_path / "moved")["fingerprint"] != seen["fingerprint"]


def encoded(kind):
    file = io.BytesIO()
    picture(64, 64).save(file, kind)
    return file.getvalue()


def huge_png(side):
    header = b"IHDR" + struct.pack(">II", side, side) + encoded("png")[24:29]
    return encoded("png")[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded("png")[33:]


def huge_jpeg():
    at = encoded("jpeg").index(b"\xff\xc0") + 5
    return encoded("jpeg")[:at] + struct.pack(">HH", 16000, 16000) + encoded("jpeg")[at + 4 :]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<html>404</html>", "neither JPEG nor PNG"),
        (encoded("jpeg")[:700], "Premature end"),
        (encoded("png")[:700], "truncated"),
        (huge_png(900_000), "900000 x 900000 pixels, which is more than the limit"),
        (huge_jpeg(), "16000 x 16000 pixels, which is more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corrupt_image_is_named(probe, root, content, message):
    (root / "val" / "a" / "bad.jpg").write_bytes(content)
    for cache in (0, 1 << 30):
        line = probe.refusal(root, 8, 8, cache)
        assert "val/a/bad.jpg" in line and message in line


def test_all_damaged_images_are_named_at_the_start_even_if_no_crop_would_reach_the_damage(probe, root):
    (root / "train/a/cut.jpg").write_bytes(encoded("jpeg")[:-40])
    (root / "val/a/empty.png").touch()
    os.mkfifo(root / "train/b/pipe.jpg")
    (root / "train/b/with a video.jpg").write_bytes(encoded("jpeg") + bytes(1000))
    output = probe.run(root, 64, 8, cache=0).fails(2)
    assert output.startswith("3 images are damaged")
    assert all(name in output for name in ("cut.jpg", "empty.png", "pipe.jpg"))


def test_other_formats_that_are_named_jpg_are_skipped(probe, root):
    before = probe.read(root)
    for kind in ("gif", "bmp", "webp", "tiff"):
        (root / f"train/a/{kind}.jpg").write_bytes(encoded(kind))
    seen = probe.read(root)
    assert "Skipping 4 images that are neither JPEG nor PNG" in seen["notes"]
    assert seen["fingerprint"] == before["fingerprint"]


def test_looks_through_the_folders_of_an_archive_and_past_those_without_images(probe, root, tmp_path):
    before = probe.read(root)
    put(root / "val/b/4.png")
    for split in ("train", "val"):
        (tmp_path / "zip/train_and_val" / split).mkdir(parents=True)
        (root / split).rename(tmp_path / "zip/train_and_val" / split / split)
    (tmp_path / "zip/train_and_val/train/train/labels").mkdir()
    (tmp_path / "zip/train_and_val/train/train/labels/all.csv").touch()
    seen = probe.read(tmp_path / "zip")
    assert (seen["class_names"], seen["valid_labels"].tolist()) == ("a/b", [0, 1])
    assert "Not using the folders labels" in seen["notes"]
    np.testing.assert_array_equal(seen["train"], before["train"])


MISTAKES = {
    "train/c holds no JPEG or PNG image": lambda root: (root / "train/c").mkdir(),
    "val/B is not one of the 2 classes": lambda root: put(root / "val/B/1.png"),
    'only the folder "a"': lambda root: (root / "train/b").rename(root / "train/a/b"),
    "no folder named train": lambda root: (root / "train").rename(root / "learn"),
    "up links to a folder that holds it": lambda root: (root / "train/a/up").symlink_to(".."),
    "gone.png: No such file": lambda root: (root / "train/a/gone.png").symlink_to("nowhere"),
    "wide.png comes to 9 x 8 pixels": lambda root: put(root / "train/b/wide.png", picture(9, 8)),
    "Python version": lambda root: (root / "cifar-10-batches-py").mkdir(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_folder_that_cannot_work_is_explained(probe, root, message):
    MISTAKES[message](root)
    assert message in probe.refusal(root)


def cifar(folder, files, label_bytes, names):
    """Writes five records a file, and returns those of the last."""
    folder.mkdir(parents=True)
    (folder / names[0]).write_text("".join(f"thing_{i}\n" for i in range(names[1])) + "\n")
    for seed, name in enumerate(files):
        records = np.random.default_rng(seed).integers(256, size=(5, label_bytes + 3072), dtype=np.uint8)
        records[:, :label_bytes] %= names[1]
        (folder / name).write_bytes(records.tobytes())
    return records[:, label_bytes - 1], records[:, label_bytes:].reshape(5, 3, 32, 32).transpose(0, 2, 3, 1)


CIFAR10 = [*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"], 1, ("batches.meta.txt", 10)
CIFAR100 = ["train.bin", "test.bin"], 2, ("fine_label_names.txt", 100)


@pytest.mark.parametrize(
    ("unpacked", "archive", "layout"),
    [
        ("cifar-10-batches-bin", "cifar-10-binary", CIFAR10),
        ("cifar-100-binary", "cifar-100-binary", CIFAR100),
    ],
)
def test_reads_cifar_unpacked_or_not(probe, tmp_path, unpacked, archive, layout):
    folder = tmp_path / "plain" / unpacked
    labels, pixels = cifar(folder, *layout)
    (tmp_path / "packed").mkdir()
    with tarfile.open(tmp_path / "packed" / f"{archive}.tar.gz", "w:gz") as file:
        file.add(folder, unpacked)
    for place in ("plain", "packed"):
        seen = probe.read(tmp_path / place)
        np.testing.assert_array_equal(seen["valid"], pixels)
        np.testing.assert_array_equal(seen["valid_labels"], labels)
        assert len(seen["train"]) == 5 * (len(layout[0]) - 1) and seen["class_names"].startswith("thing_0/")
    os.truncate(folder / layout[0][0], 4000)
    assert f"{layout[0][0]} is truncated" in probe.refusal(folder)


@pytest.mark.parametrize("kind", ["folders", "cifar"])
def test_launched_ranks_all_see_what_one_process_does(probe, jobs, root, tmp_path, kind):
    if kind == "cifar":
        cifar(root := tmp_path / "cifar", *CIFAR100)
    alone = probe.read(root, 6, 6)
    jobs.run("--nproc-per-node 3 --no-python", *probe.command(root, 6, 6)).succeeds()
    for rank in range(3):
        np.testing.assert_equal(probe.result(rank), alone)


@pytest.fixture
def server():
    """Serves its `files` on loopback, and lists the paths that were `asked` for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            status, headers, body = server.files.get(self.path, (404, {}, b""))
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        server.env = {
            "LOCKSTEP_CACHE": "cache",
            "LOCKSTEP_DATA_MIRROR": server.url,
            "HF_ENDPOINT": server.url,
            "no_proxy": "*",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_download_is_made_once_and_appears_only_whole_and_right(probe, jobs, server, tmp_path):
    body = os.urandom(300_000)

    def download():
        digest = hashlib.md5(body).hexdigest()
        return jobs.start(probe.program, "download", f"{server.url}/f", "cache/f", digest, env=server.env)

    for answer, message in (
        ((404, {}, b"gone"), "404"),
        ((200, {"Content-Length": len(body)}, body[:999]), "cannot download"),
        ((200, {}, body[::-1]), "its checksum is"),
    ):
        server.files["/f"] = answer
        assert message in download().fails(1)
        assert not list((tmp_path / "cache").iterdir())
    server.files["/f"], server.asked = (200, {}, body), []
    for process in [download() for _ in range(3)]:
        process.succeeds()
    assert server.asked == ["/f"] and (tmp_path / "cache/f").read_bytes() == body


def test_a_named_data_set_comes_from_the_cache_or_is_checked(jobs, server, tmp_path):
    def train(name):
        return jobs.start(jobs.command, "train", "mnist-mlp", "--epochs=1", "--data", name, env=server.env)

    server.files["/mnist/train-images-idx3-ubyte.gz"] = (200, {}, gzip.compress(b"forged"))
    assert "should be f68b3c2dcbeaaa9fbdd348bbdeb94873" in train("mnist").fails(1)
    cifar(tmp_path / "unpacked", *CIFAR10)
    (tmp_path / "cache/data/cifar10").mkdir()
    with tarfile.open(tmp_path / "cache/data/cifar10/cifar-10-binary.tar.gz", "w:gz") as file:
        file.add(tmp_path / "unpacked", "cifar-10-batches-bin")
    train("cifar10").succeeds()
    assert len(server.asked) == 1


def test_hub_weights_are_checked_against_the_digest_of_the_redirect(jobs, server, root):
    def predict(name):
        flags = ["mnist-mlp", "--weights", name, root / "val/a/3.png"]
        return jobs.start(jobs.command, "predict", *flags, env=server.env)

    shapes = {"1.weight": (128, 784), "1.bias": 128, "3.weight": (4, 128)}
    body = save({"3.bias": np.arange(4.0), **{name: np.zeros(shape) for name, shape in shapes.items()}})
    redirect = {"Location": "/blob", "X-Linked-ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
    server.files = {
        "/me/mlp.v1/resolve/main/model.safetensors": (302, redirect, b""),
        "/blob": (200, {}, body + b" "),
    }
    assert "its checksum is" in predict("me/mlp.v1").fails(1)
    server.files["/blob"] = (200, {}, body)
    assert "3.png: 3 64.4%, 2 23.7%, 1 8.7%" in predict("me/mlp.v1").succeeds()
    server.asked.clear()
    predict("me/mlp.v1").succeeds()
    for path in ("runs/typo.safetensors", "data/typo", "../up"):
        assert "No such file" in predict(path).fails(2)
    assert not server.asked
