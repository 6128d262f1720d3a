import io
import json
import os
import threading

import pytest
from PIL import Image, ImageOps

import shardwright
from shardwright.steps import fetch
from tests.support.examples import convert_files, encoded, pixels, write_parquet, write_text

PNG = encoded(pixels(3))
IMAGE = {"image": {"type": "image", "column": "path"}}


@pytest.fixture
def folder(tmp_path):
    write_text(tmp_path, PNG, "table/images/a.png")
    write_text(tmp_path, PNG, "table-private/b.png")
    return tmp_path / "table"


def convert_paths(folder, *paths, schema=IMAGE, **options):
    table = write_text(folder, "".join(json.dumps({"path": path}) + "\n" for path in paths))
    return convert_files(table, schema=schema, **options)


def test_paths_bytes_and_structs_give_one_record(folder):
    from_csv = convert_files(write_text(folder, "path,n\nimages/a.png,1\n,2\n", "input.csv"), schema=IMAGE)
    assert from_csv.column("image/encoded") == [[PNG], None]
    assert from_csv.records[0]["image/width"] == [8]
    for column in ([PNG], [{"bytes": PNG, "path": "/gone.png"}], [{"bytes": None, "path": "images/a.png"}]):
        assert (
            convert_files(write_parquet(folder, {"path": [*column, None]}), schema=IMAGE).payloads
            == from_csv.payloads
        )


def test_ways_to_name_a_file_inside_the_folder(folder):
    (folder / "link.png").symlink_to("images/a.png")
    paths = [
        "./images//a.png",
        "images/../link.png",
        "images\\a.png",
        f"{folder}/link.png",
        f"file://{folder}/link.png",
    ]
    assert convert_paths(folder, *paths).column("image/encoded") == [[PNG]] * 5


def test_a_path_that_leads_outside_needs_its_root_named(folder):
    private = folder.with_name("table-private")
    (folder / "link.png").symlink_to(private / "b.png")
    (folder / "door").symlink_to(private)
    paths = [
        "../table-private/b.png",
        f"{private}/b.png",
        f"file://{private}/b.png",
        "link.png",
        "door/b.png",
    ]
    paths += ["door/../table-private/b.png", "..\\table-private\\b.png"]
    refused = convert_paths(folder, *paths, "../absent.png")
    assert [bad.fault.reason for bad in refused.rejected] == ["the path leads outside the table's folder"] * 8
    assert "line 1, column 'path'" in refused.errors[0] and "--file-root" in refused.errors[0]
    assert convert_paths(folder, *paths, roots=[str(private)]).column("image/encoded") == [[PNG]] * 7


def test_a_loop_of_links_hides_no_way_out(folder):
    (folder / "loop").symlink_to("loop")
    (folder / "door").symlink_to(folder.with_name("table-private"))
    (folder / "detour").symlink_to("loop/../door")
    paths = ["loop", "loop/../door/b.png", "loop/../door/../loop/../table/door/b.png", "loop/../detour/b.png"]
    assert convert_paths(folder, *paths).payloads == []


def test_missing_and_damaged_images_are_bad_rows(folder):
    write_text(folder, PNG[:-5], "cut.png")
    write_text(folder, "<html>", "page.png")
    os.mkfifo(folder / "pipe")
    absent = ["gone.png", "images", ".", "pipe", "a\0b", "x" * 5000, "cut.png/x"]
    result = convert_paths(folder, *absent, "images/a.png", "cut.png", "page.png")
    assert result.places == [(7, 0)]
    assert [bad.fault.reason for bad in result.rejected] == ["there is no such file"] * 7 + [
        "the PNG image is cut short or damaged",
        "not a JPEG, PNG, BMP, GIF or WebP image",
    ]
    assert result.rejected[0].raw == '{"path": "gone.png"}'


def test_files_lists_of_files_defaults_and_required(folder):
    write_text(folder, "", "empty")
    entry = {"type": "file", "column": "path"}
    lists = convert_paths(
        folder, ["empty", "images/a.png"], [], None, ["gone"], schema={"f": entry | {"shape": -1}}
    )
    assert lists.column("f") == [[b"", PNG], [], None]
    assert "found 'gone'" in lists.errors[0]
    assert convert_paths(folder, None, "empty", schema={"f": entry | {"default": "images/a.png"}}).column(
        "f"
    ) == [[PNG], [b""]]
    assert (
        len(convert_paths(folder, None, "", "empty", schema={"f": entry | {"required": True}}).rejected) == 2
    )


def test_boxes_in_pixels_are_divided_by_their_images_size(folder):
    columns = {"path": [PNG, PNG, None, None], "bbox": [[[2, 3, 6, 3]], [[2, 3, 7, 3]], [[0, 0, 1, 1]], []]}
    entry = IMAGE["image"] | {"boxes": {"column": "bbox", "format": "xywh", "pixels": "normalize"}}
    result = convert_files(write_parquet(folder, columns), schema={"image": entry})
    sides = [result.column(f"image/object/bbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
    assert sides == [[[at], []] for at in (0.25, 0.5, 1, 1)]
    assert [bad.fault.reason for bad in result.rejected] == [
        "a box lies outside its image",
        "there are boxes in pixels, but no image",
    ]


def photo(orientation, format):
    """Its stored pixels are 20 by 40, with an object at (2, 4, 8, 16). Pillow says where that shows."""
    image, exif, file = Image.new("L", (20, 40)), Image.Exif(), io.BytesIO()
    image.paste(255, (2, 4, 8, 16))
    exif[0x0112] = orientation
    image.save(file, format, exif=exif, quality=100)
    shown = ImageOps.exif_transpose(Image.open(file)).convert("L").point(lambda value: 255 * (value > 127))
    return file.getvalue(), list(shown.getbbox()), shown.size


@pytest.mark.parametrize(("format", "unit"), [("JPEG", "normalize"), ("PNG", "keep"), ("WEBP", None)])
def test_boxes_on_a_turned_photo(folder, format, unit):
    files, boxes, sizes = zip(*(photo(orientation, format) for orientation in range(1, 9)), strict=True)
    if unit is None:
        boxes = [
            [v / s for v, s in zip(box, size * 2, strict=True)]
            for box, size in zip(boxes, sizes, strict=True)
        ]
    table = write_parquet(folder, {"path": [*files, files[5]], "b": [*([box] for box in boxes), []]})

    def converted(**settings):
        image = IMAGE["image"] | {"boxes": {"column": "b", "pixels": unit, **settings}}
        return convert_files(table, schema={"image": image})

    refused, upright = converted(), converted(drawn_on="upright")
    assert (len(refused.records), len(refused.rejected)) == (2, 7)
    assert "Exif orientation" in refused.errors[0] and "drawn_on" in refused.errors[0]
    right = (2, 4, 8, 16) if unit == "keep" else (0.1, 0.1, 0.4, 0.4)
    for side, value in zip(("xmin", "ymin", "xmax", "ymax"), right, strict=True):
        key = f"image/object/bbox/{side}{'_pixels' * (unit == 'keep')}"
        assert upright.column(key)[:8] == [[pytest.approx(value)]] * 8
    if unit == "keep":
        assert converted(drawn_on="stored").column(key)[:8] == [[box[3]] for box in boxes]


def test_a_dataset_of_turned_photos_is_converted_again_as_it_is(folder):
    file, box, _ = photo(6, "JPEG")
    image = IMAGE["image"] | {"boxes": {"column": "b", "pixels": "normalize", "drawn_on": "upright"}}
    first, second = folder / "first", folder / "second"
    shardwright.convert([{"path": file, "b": [box]}], first, schema={"features": {"image": image}})
    shardwright.convert(first, second)
    assert list(shardwright.load(second).records()) == list(shardwright.load(first).records())
    assert "drawn_on" not in json.dumps(json.loads((first / "shardwright.json").read_text())["schema"])


def test_batches_are_bounded_by_bytes_and_count_each_row_once(folder, monkeypatch):
    monkeypatch.setattr(fetch, "BATCH_BYTES", 3 * len(PNG))

    def repeat(row):
        return None if row["path"] == "skip" else [{"path": row["path"] or 1 / 0}] * 2

    result = convert_paths(folder, "skip", None, *["images/a.png"] * 10, "gone", map=repeat)
    assert (len(result.payloads), len(result.rejected), result.dropped, result.added) == (20, 3, 1, 11)
    assert len(result.batches) == 7


def test_prefetching_is_concurrent_ordered_and_within_its_budget(monkeypatch):
    monkeypatch.setattr(fetch, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(fetch, "AHEAD_BYTES", 30)
    together, held = threading.Barrier(3, timeout=30), set()

    def task(files):
        if files.row in (2, 3, 4):
            together.wait()
        held.add(files.row)
        return files

    rows = (fetch.Files(index, 500 if index == 9 else 10) for index in range(50))
    for index, files in enumerate(fetch.prefetched(task, rows)):
        assert files.row == index and len(held) <= (1 if index == 9 else 3)
        held.remove(index)
        if index == 40:
            break  # Leaving early must not hang on the tasks that wait.
