import gzip
import os
import pickle
import shutil

import pytest
from helpers import SHARED, call, needs_shared, refusal

import data
from benchmarks import synthetic
from support.cli import UserError
from support.datasets import SPLITS, DataOptions, Dataset


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def clip(path, T=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    synthetic.write_clip(path, T, 16, 16, "mp4" if path.suffix == ".mp4" else "png", 0)


def opened(folder, **options):
    return Dataset(DataOptions(data=str(folder), **options))


def listed(dataset, split):
    return [(clip.name, clip.frames, clip.text) for clip in dataset.clips(split)]


PHOENIX = "PHOENIX-2014-T-release-v3/PHOENIX-2014-T"


@pytest.mark.parametrize("inner", ["", "PHOENIX-2014-T-release-v3", PHOENIX])
def test_phoenix14t(tmp_path, inner):
    for split, text in {"train": "es regnet", "train-complex-annotation": "es regnet .", "test": "sonne"}.items():
        table = f"name|video|start|end|speaker|orth|translation\nday-1|day-1/1/*.png|-1|-1|Signer01|REGEN|{text}\n"
        put(tmp_path / PHOENIX / f"annotations/manual/PHOENIX-2014-T.{split}.corpus.csv", table)
        clip(tmp_path / PHOENIX / f"features/fullFrame-210x260px/{split}/day-1", 3)
    before = sorted(tmp_path.rglob("*"))
    dataset = opened(tmp_path / inner)
    assert (dataset.lang, dataset.splits, listed(dataset, "train")) == (
        "de",
        ["train", "test"],
        [("day-1", 3, "es regnet")],
    )
    assert sorted(tmp_path.rglob("*")) == before  # nothing is written, so the folder may be read-only


@pytest.mark.parametrize("frames", ["sentence_frames-512x512", "sentence_frames-512x512/frames_512x512"])
def test_csl_daily(tmp_path, frames, capsys):
    put(tmp_path / "CSL/sentence_label/split_1.txt", "name|split\nS1|train\nS2|test\nS5|train\n")
    rows = "index|name|length|gloss|char|word|postag\n"
    rows += "0|S1|2|x|你 好 ！|你好 ！|r\n1|S2|2|x|再 见|再见|v\n2|S7|2|x|好|好|a\n"
    put(tmp_path / "CSL/sentence_label/video_map.txt", rows)
    for name in ("S1", "S2"):
        clip(tmp_path / "CSL" / frames / name)
    dataset = opened(tmp_path)
    assert (dataset.lang, listed(dataset, "train")) == ("zh", [("S1", 2, "你好！")])
    said = capsys.readouterr().err
    assert "S5 (train) has no sentence" in said and "S7 is in no split" in said


def test_how2sign(tmp_path, capsys):
    table = 'SENTENCE_ID\tSENTENCE_NAME\tSENTENCE\n1\t-a_1-front\t"Say ""hi""."\n1\t-a_1-side\tNA\n2\tgone\tLost.\n'
    for split in ("val", "test"):
        put(tmp_path / f"how2sign_realigned_{split}.csv", table)
    for name in ("-a_1-front", "-a_1-side"):
        clip(tmp_path / f"clips/raw_videos/{name}.mp4")
    dataset = opened(tmp_path)
    assert (dataset.lang, listed(dataset, "dev")) == ("en", [("-a_1-front", 2, 'Say "hi".'), ("-a_1-side", 2, "NA")])
    assert "Leaving out 1 of 3 dev clips" in capsys.readouterr().err
    with pytest.raises(UserError, match="row 4: .*gone.mp4 is missing"):
        dataset.clips("test", scored=True)


def test_gfslt_labels_and_no_code_from_them(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def label(T):
        return {"text": "sonne", "length": T, "imgs_path": [f"dev/day-1/images{t + 1:04}.png" for t in range(T)]}

    (tmp_path / "labels").mkdir()
    for split, content in {"dev": label(2), "train": label(3), "test": Trap()}.items():
        (tmp_path / f"labels/labels.{split}").write_bytes(gzip.compress(pickle.dumps({"dev/day-1": content})))
    clip(tmp_path / "elsewhere/frames/dev/day-1")
    dataset = opened(tmp_path / "labels", frames=str(tmp_path / "elsewhere"))
    assert listed(dataset, "dev") == listed(opened(tmp_path), "dev") == [("day-1", 2, "sonne")]
    with pytest.raises(UserError, match="2 of its 3 frames"):
        dataset.clips("train")
    with pytest.raises(UserError, match="only plain data"):
        dataset.clips("test")
    assert not (tmp_path / "ran").exists()


def test_own_tables(tmp_path, capsys):
    for name, T in {"a/1.mp4": 2, "b/1.mp4": 3, "-手语 clip": 4, "cafe\u0301": 1}.items():
        clip(tmp_path / "mine" / name, T)
    put(tmp_path / "mine/Test.TSV", "video\ttext\na\\1.mp4\t12\n.\\b\\1.mp4\tNA\n-手语 clip/\t=1+1\ncaf\u00e9\tx\n")
    call(data, "--data", tmp_path, "--list")
    assert capsys.readouterr().out.splitlines() == [
        "test\ta/1.mp4\t2\t12",
        "test\tb/1.mp4\t3\tNA",
        "test\t-手语 clip\t4\t=1+1",
        "test\tcaf\u00e9\t1\tx",
    ]
    with pytest.raises(UserError, match="--lang"):
        _ = opened(tmp_path).lang
    with pytest.raises(UserError, match="no train split"):
        opened(tmp_path).clips("train")
    shutil.copy(tmp_path / "mine/Test.TSV", tmp_path / "mine/test.csv")
    assert "could be the test split" in refusal(data, "--data", tmp_path)


def test_every_problem_is_reported_by_file_and_row(tmp_path, capsys):
    for name in ("good", "wordless", "broken", "cut.mp4"):
        clip(tmp_path / name)
    (tmp_path / "hollow").mkdir()
    (tmp_path / "broken/images0002.png").write_text("not a picture")
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "cut.mp4").read_bytes()[:-99])
    put(tmp_path / "train.csv", "video,text\ngood,a\nabsent,b\nhollow,c\nwordless,\nbroken,d\ncut.mp4,e\n,f\n")
    put(tmp_path / "test.csv", "video,text\n./good,a\nlost,b\n")
    assert "8 problems" in refusal(data, "--data", tmp_path)
    report = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    causes = [
        "is missing",
        "is empty",
        "sentence for wordless is empty",
        "cannot be read",
        "truncated",
        "name is empty",
    ]
    for row, cause in enumerate(causes, 3):
        assert cause in report[f"train.csv row {row}"]
    assert "two splits" in report["test.csv row 2"] and "missing" in report["test.csv row 3"]


@needs_shared
def test_the_real_annotations():
    phoenix = opened(SHARED / "data/phoenix14t")
    assert [len(phoenix.rows(split)) for split in SPLITS] == [7096, 519, 642]
    assert not any(clip.text.endswith(" .") for clip in phoenix.rows("train"))
    assert [clip.frames for clip in phoenix.checked("test") if clip.frames] == [2]
    assert [len(opened(SHARED / "data/how2sign").clips(split)) for split in SPLITS] == [24, 4, 4]


@needs_shared
@pytest.mark.parametrize(
    "file, split, count",
    [("phoenix14t/labels.test", "test", 642), ("how2sign/how2sign_realigned_val.csv", "dev", 1741)],
)
def test_real_label_files(tmp_path, file, split, count):
    shutil.copy(SHARED / "data" / file, tmp_path)
    assert len({clip.name for clip in opened(tmp_path).rows(split) if clip.text}) == count


def test_tables_are_found_among_many_clips(tmp_path):
    for name in [*(f"{n}.mp4" for n in range(300)), "train.csv", "dev.csv", "test.csv"]:
        put(tmp_path / "mine" / name, "")
    assert opened(tmp_path).splits == ["train", "dev", "test"]


def test_a_named_data_set_keeps_its_language_over_a_checkpoints(tmp_path):
    put(tmp_path / "how2sign_realigned_val.csv", "")
    assert opened(tmp_path, lang="de", typed={"data"}).lang == "en"
    assert opened(tmp_path, lang="de", typed={"data", "lang"}).lang == "de"
