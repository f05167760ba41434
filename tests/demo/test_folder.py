import numpy as np
import pytest
import torch
from PIL import Image

from autoaccum.demo.data import DemoError, list_folder, load_data, read_image
from tests.demo.images import save, write_classes


def filled(mode, colour, size=(8, 8)):
    return Image.new(mode, size, colour)


def palette(colour):
    image = filled("P", 0)
    image.putpalette(colour)
    return image


def named(files, listing):
    return {(path.parent.name, listing.classes[label]) for path, label in files}


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.png", filled("L", 100), {}, (100, 100, 100)),
        ("bits.png", filled("1", 1), {}, (255, 255, 255)),
        ("opaque.png", filled("RGBA", (200, 10, 30, 255)), {}, (200, 10, 30)),
        ("clear.png", filled("RGBA", (200, 10, 30, 0)), {}, (255, 255, 255)),
        ("half.png", filled("LA", (0, 128)), {}, (127, 127, 127)),
        ("deep.png", filled("I;16", 100 * 257), {}, (100, 100, 100)),
        ("deep.tif", filled("I;16", 100 * 257), {}, (100, 100, 100)),
        ("float.tif", filled("F", 0.4), {}, (102, 102, 102)),
        ("palette.gif", palette((200, 10, 30)), {}, (200, 10, 30)),
        ("palette.png", palette((200, 10, 30)), {"transparency": 0}, (255, 255, 255)),
        ("print.tif", filled("CMYK", (0, 255, 255, 0)), {}, (255, 0, 0)),
        ("misnamed.jpg", filled("RGB", (1, 2, 3)), {"format": "PNG"}, (1, 2, 3)),
    ],
)
def test_each_kind_of_image_keeps_its_colour(tmp_path, name, image, options, colour):
    pixels = read_image(save(image, tmp_path / name, **options), 8)
    assert torch.equal(pixels, torch.tensor(colour).byte()[:, None, None].expand(3, 8, 8))


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    image, exif = filled("L", 0), Image.Exif()
    image.paste(255, (0, 0, 4, 8))
    exif[0x0112] = 6  # The left side is the top.
    pixels = read_image(save(image, tmp_path / "photo.png", exif=exif), 8)
    assert pixels[:, :4].eq(255).all() and pixels[:, 4:].eq(0).all()


def test_mixed_sizes_come_out_at_one_size(tmp_path):
    for index, size in enumerate([(1, 1), (5, 9), (16, 16), (300, 40)]):
        for name in "ab":
            save(filled("L", 255, size), tmp_path / name / f"{index}.jpg")
    train = load_data(str(tmp_path), 16).train
    images = torch.stack([image for image, _ in train])
    torch.testing.assert_close(images, torch.full((8, 3, 16, 16), 2.0))


def test_upper_case_extensions_and_nested_folders_are_found(tmp_path):
    names = ["a/1.JPG", "a/2.Png", "b/3.JPEG", "b/2024/4.BMP"]
    paths = {save(filled("RGB", "red"), tmp_path / name) for name in names}
    assert {path for path, _ in list_folder(tmp_path).train} == paths


def test_stray_files_and_folders_are_neither_images_nor_classes(tmp_path):
    before = list_folder(write_classes(tmp_path))
    for name in (".DS_Store", "notes.txt", "red/._0.png", "red/Thumbs.db"):
        (tmp_path / name).write_text("junk")
    for name in (".ipynb_checkpoints/0.png", "__MACOSX/red/0.png", "red/.cache/0.png", "0.png"):
        save(filled("L", 0), tmp_path / name)
    (tmp_path / "empty").mkdir()
    (tmp_path / "red" / "up").symlink_to(tmp_path)
    assert list_folder(tmp_path) == before


@pytest.mark.parametrize("inside", [".", "train"])
def test_without_a_test_folder_a_fifth_of_each_class_is_held_out(tmp_path, inside):
    write_classes(tmp_path / inside, count=10)
    listing = list_folder(tmp_path)
    assert [label for _, label in listing.test] == [0, 0, 1, 1]
    assert len(set(listing.train) - set(listing.test)) == len(listing.train) == 16
    assert "held out" in listing.notes[0]


def test_labels_follow_the_class_names_when_the_test_folder_lacks_one(tmp_path):
    write_classes(tmp_path / "Train", ("blue", "green", "red"))
    write_classes(tmp_path / "Test", ("green", "red"))
    listing = list_folder(tmp_path)
    assert named(listing.test, listing) == {("green", "green"), ("red", "red")}
    assert (len(listing.train), listing.notes) == (15, [])


def test_a_class_that_only_the_test_folder_has_is_left_out_by_name(tmp_path):
    write_classes(tmp_path / "train", ("blue", "red"))
    write_classes(tmp_path / "test", ("green", "red"))
    listing = list_folder(tmp_path)
    assert named(listing.test, listing) == {("red", "red")}
    assert "green" in listing.notes[0]


def test_an_unlabelled_test_folder_gives_way_to_the_validation_folder(tmp_path):
    write_classes(tmp_path / "train")
    write_classes(tmp_path / "val")
    save(filled("L", 0), tmp_path / "test" / "0.png")
    assert [path.parts[-3] for path, _ in list_folder(tmp_path).test] == ["val"] * 10


def test_train_can_be_the_name_of_a_class(tmp_path):
    for name in ("bus", "train"):
        save(filled("L", 0), tmp_path / name / "0.png")
    assert list_folder(tmp_path).classes == ["bus", "train"]


@pytest.mark.parametrize(
    "names", [[], ["0.png"], ["cats/0.png"], ["train/0.png", "test/0.png"]], ids=str
)
def test_a_folder_without_classes_is_refused_with_the_layout(tmp_path, names):
    for name in names:
        save(filled("L", 0), tmp_path / name)
    with pytest.raises(DemoError, match="FOLDER/CLASS/IMAGE"):
        list_folder(tmp_path)


@pytest.mark.parametrize("kept", [0, 0.01, 0.7])
def test_a_corrupt_file_is_named_before_training(tmp_path, kept):
    noise = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    path = save(Image.fromarray(noise), write_classes(tmp_path) / "red" / "broken.jpg")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DemoError, match=r"broken\.jpg.*Replace or remove"):
        load_data(str(tmp_path), 32)


def test_class_folders_that_link_to_each_other_give_each_file_once(tmp_path):
    before = list_folder(write_classes(tmp_path))
    (tmp_path / "red" / "other").symlink_to(tmp_path / "blue")
    (tmp_path / "blue" / "other").symlink_to(tmp_path / "red")
    assert list_folder(tmp_path) == before


def test_classes_and_images_may_be_links_to_elsewhere(tmp_path):
    store, root = write_classes(tmp_path / "store"), tmp_path / "root"
    (root / "b").mkdir(parents=True)
    (root / "a").symlink_to(store / "red")
    (root / "b" / "only.png").symlink_to(store / "blue" / "0.png")
    listing = list_folder(root)
    assert sorted(label for _, label in listing.train + listing.test) == [0] * 5 + [1]
