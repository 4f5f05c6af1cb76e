import gzip
import os
import pickle
import shutil

import numpy as np
import pytest
from helpers import (
    SHARED,
    call,
    describe_flags,
    finetune_flags,
    needs_shared,
    open_clips,
    pretrain_flags,
    refusal,
)

import describe
import evaluate
import finetune
import pretrain
import translate
from benchmarks import synthetic
from support.errors import UserError
from support.options import DataOptions
from support.reading import check
from support.reading.arguments import entries_in
from support.reading.clips import read_frames
from support.reading.corpus import Corpus
from support.reading.opening import open_entries
from support.splits import SPLITS


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def clip(path, T=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    synthetic.write_clip(path, T, 16, 16, "mp4" if path.suffix == ".mp4" else "png", 0)


@pytest.fixture(autouse=True)
def somewhere_else(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("runs"))  # for the default --out


def opened(folder, **options):
    return Corpus(DataOptions(data=str(folder), **options))


def listed(dataset, split):
    return [(clip.name, clip.frames, clip.text) for clip in dataset.clips([split])]


PHOENIX = "PHOENIX-2014-T-release-v3/PHOENIX-2014-T"


@pytest.mark.parametrize("inner", ["", "PHOENIX-2014-T-release-v3", PHOENIX])
def test_phoenix14t(tmp_path, inner):
    for split, text in {
        "train": "es regnet",
        "train-complex-annotation": "es regnet .",
        "test": "sonne",
    }.items():
        table = "name|video|start|end|speaker|orth|translation\n"
        table += f"day-1|day-1/1/*.png|-1|-1|Signer01|REGEN|{text}\n"
        put(tmp_path / PHOENIX / f"annotations/manual/PHOENIX-2014-T.{split}.corpus.csv", table)
        clip(tmp_path / PHOENIX / f"features/fullFrame-210x260px/{split}/day-1", 3)
    before = sorted(tmp_path.rglob("*"))
    dataset = opened(tmp_path / inner)
    assert (dataset.lang, dataset.splits, listed(dataset, "train")) == (
        "de",
        ["train", "test"],
        [("day-1", 3, "es regnet")],
    )
    assert (
        sorted(tmp_path.rglob("*")) == before
    )  # nothing is written, so the folder may be read-only


@pytest.mark.parametrize(
    "frames", ["sentence_frames-512x512", "sentence_frames-512x512/frames_512x512"]
)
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
    table = "SENTENCE_ID\tSENTENCE_NAME\tSENTENCE\n"
    table += '1\t-a_1-front\t"Say ""hi""."\n1\t-a_1-side\ttrue\n2\tgone\tLost.\n'
    for split in ("val", "test"):
        put(tmp_path / f"how2sign_realigned_{split}.csv", table)
    for name in ("-a_1-front", "-a_1-side"):
        clip(tmp_path / f"clips/raw_videos/{name}.mp4")
    dataset = opened(tmp_path)
    assert (dataset.lang, listed(dataset, "dev")) == (
        "en",
        [("-a_1-front", 2, 'Say "hi".'), ("-a_1-side", 2, "true")],
    )
    assert "Leaving out 1 of 3 dev clips" in capsys.readouterr().err
    with pytest.raises(UserError, match="row 4: .*gone is missing"):
        dataset.clips(["test"], scored=True)


def test_gfslt_labels_and_no_code_from_them(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def label(T):
        return {
            "text": "sonne",
            "length": T,
            "imgs_path": [f"dev/day-1/images{t + 1:04}.png" for t in range(T)],
        }

    (tmp_path / "labels").mkdir()
    for split, content in {"dev": label(2), "train": label(3), "test": Trap()}.items():
        (tmp_path / f"labels/labels.{split}").write_bytes(
            gzip.compress(pickle.dumps({"dev/day-1": content}))
        )
    clip(tmp_path / "elsewhere/frames/dev/day-1")
    dataset = opened(tmp_path / "labels", frames=str(tmp_path / "elsewhere"))
    assert listed(dataset, "dev") == listed(opened(tmp_path), "dev") == [("day-1", 2, "sonne")]
    with pytest.raises(UserError, match="2 of its 3 frames"):
        dataset.clips(["train"])
    with pytest.raises(UserError, match="only plain data"):
        dataset.clips(["test"])
    assert not (tmp_path / "ran").exists()


def test_own_tables(tmp_path, capsys):
    for name, T in {"a/1.mp4": 2, "b/1.mp4": 3, "-手语 clip": 4, "cafe\u0301": 1}.items():
        clip(tmp_path / "mine" / name, T)
    put(
        tmp_path / "mine/Test.TSV",
        "video\ttext\na\\1.mp4\t12\n.\\b\\1.mp4\ttrue\n-手语 clip/\t=1+1\ncaf\u00e9\tx\n",
    )
    call(check, "--data", tmp_path, "--list")
    assert capsys.readouterr().out.splitlines() == [
        "test\ta/1.mp4\t2\t12",
        "test\tb/1.mp4\t3\ttrue",
        "test\t-手语 clip\t4\t=1+1",
        "test\tcaf\u00e9\t1\tx",
    ]
    with pytest.raises(UserError, match="--lang"):
        _ = opened(tmp_path).lang
    with pytest.raises(UserError, match="no train split"):
        opened(tmp_path).clips(["train"])
    shutil.copy(tmp_path / "mine/Test.TSV", tmp_path / "mine/test.csv")
    assert "could be the test split" in refusal(check, "--data", tmp_path)


def test_every_problem_is_reported_by_file_and_row(tmp_path, capsys):
    for name in ("good", "wordless", "broken", "cut.mp4"):
        clip(tmp_path / name)
    (tmp_path / "hollow").mkdir()
    (tmp_path / "broken/images0002.png").write_text("not a picture")
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "cut.mp4").read_bytes()[:-99])
    put(
        tmp_path / "train.csv",
        "video,text\ngood,a\nabsent,b\nhollow,c\nwordless,\nbroken,d\ncut.mp4,e\n,f\n",
    )
    put(tmp_path / "test.csv", "video,text\n./good,a\nlost,b\n")
    assert "8 problems" in refusal(check, "--data", tmp_path)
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
    assert [len(phoenix.entries(split)) for split in SPLITS] == [7096, 519, 642]
    assert not any(clip.text.endswith(" .") for clip in phoenix.entries("train"))
    assert [clip.frames for clip in open_entries(phoenix.entries("test")).clips.values()] == [2]
    assert [len(opened(SHARED / "data/how2sign").clips([split])) for split in SPLITS] == [24, 4, 4]


@needs_shared
@pytest.mark.parametrize(
    "file, split, count",
    [("phoenix14t/labels.test", "test", 642), ("how2sign/how2sign_realigned_val.csv", "dev", 1741)],
)
def test_real_label_files(tmp_path, file, split, count):
    shutil.copy(SHARED / "data" / file, tmp_path)
    assert len({clip.name for clip in opened(tmp_path).entries(split) if clip.text}) == count


def test_tables_are_found_among_many_clips(tmp_path):
    for name in [*(f"{n}.mp4" for n in range(300)), "train.csv", "dev.csv", "test.csv"]:
        put(tmp_path / "mine" / name, "")
    assert opened(tmp_path).splits == ["train", "dev", "test"]


def test_a_named_data_set_keeps_its_language_over_a_checkpoints(tmp_path):
    put(tmp_path / "how2sign_realigned_val.csv", "")
    assert opened(tmp_path, lang="de", inherited={"lang"}).lang == "en"
    assert opened(tmp_path, lang="de").lang == "de"


def listing(capsys, *flags):
    call(check, *flags, "--list")
    return [line.split("\t") for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    "separator, times",
    [
        (",", "0 0.8 8E-01 2.4"),
        (";", "0 0,8 0,8 2,4"),
        ("\t", "00:00:00,000 00:00:00,800 00:00.8 0:00:02.400"),
    ],
)
def test_start_and_end_select_the_frames(tmp_path, capsys, separator, times):
    clip(tmp_path / "a.mp4", 60)
    a, b, c, d = times.split()
    rows = [
        ("video", "Start", "End", "text"),
        ("a.mp4", a, b, "x"),
        ("a", c, d, "y"),
        ("a.mp4", "-1", "-1", "z"),
    ]
    put(tmp_path / "test.csv", "\n".join(map(separator.join, rows)))
    assert [row[1:3] for row in listing(capsys, "--data", tmp_path)] == [
        ["a.mp4@0-0.8", "20"],
        ["a@0.8-2.4", "40"],
        ["a.mp4", "60"],
    ]


@pytest.mark.parametrize(
    "row, cause",
    [
        ("a.mp4,2,3,x", "row 3: 2 to 3 s is not within"),
        ("a.mp4,0,2s,x", "row 3: the end '2s' is neither"),
        ("a.mp4,0,1:75,x", "row 3: the end '1:75' is neither"),
        ("a.mp4,-2,1,x", "row 3: the start '-2' is neither"),
        ("frames,0,1,x", "need --fps"),
    ],
)
def test_a_bad_range_is_refused_by_row(tmp_path, row, cause):
    clip(tmp_path / "a.mp4", 60), clip(tmp_path / "frames")
    put(tmp_path / "test.csv", f"video,start,end,text\na.mp4,0,1,x\n{row}\n")
    assert cause in refusal(check, "--data", tmp_path)


def test_one_table_with_other_columns_through_every_command(inputs, tmp_path, capsys):
    clip(tmp_path / "videos/talk.mp4", 50)
    put(tmp_path / "videos/talk.gif", "a preview")
    splits = ["train"] * 4 + ["valid", "Val", "test"]
    rows = [
        f"v{n}\ttalk\t{n / 5}\t{(n + 1) / 5}\train {'in ' * n}the north\t{s}"
        for n, s in enumerate(splits)
    ]
    put(tmp_path / "all.tsv", "\n".join(["vid\tyid\tstart\tend\traw-text\tsplit", *rows]))
    source, out = (
        ["--data", tmp_path / "all.tsv", "--frames", tmp_path / "videos"],
        tmp_path / "run",
    )
    assert "has vid, yid, start, end, raw-text, split; name them with --columns" in refusal(
        check, *source
    )
    assert "needs the columns yid and raw_text and begin" in refusal(
        check, *source, "--columns", "video=yid,text=raw-text,start=begin"
    )
    source += ["--columns", "video=yid,text=raw-text"]
    assert [(row[0], row[2]) for row in listing(capsys, *source)] == [
        (s, "5") for s in ["train"] * 4 + ["dev", "dev", "test"]
    ]
    call(describe, *describe_flags(inputs, out), *source)
    assert "35 new descriptions" in capsys.readouterr().err
    call(pretrain, *pretrain_flags(inputs, out), *source)
    call(finetune, *finetune_flags(out))  # from here on, the checkpoint has the columns
    call(evaluate, "--out", out, "--max-new-tokens", 8)
    assert "seen" not in capsys.readouterr().out  # other parts of the same video are other clips
    call(translate, *source[1:4], "--out", out, "--max-new-tokens", 8, "--split", "test")
    assert capsys.readouterr().out == (out / "eval/test.txt").read_text()
    call(
        evaluate, "--hyp", out / "eval/test.txt", "--ref", source[1], *source[4:], "--split", "test"
    )
    assert "1 sentences" in capsys.readouterr().out


def test_an_id_finds_its_file_unless_there_are_two(tmp_path):
    for name in ("one.v2.mp4", "two.mp4"):
        clip(tmp_path / name)
    for name in ("one.v2.json", "two.MOV"):
        shutil.copy(tmp_path / "two.mp4", tmp_path / name)
    put(tmp_path / "test.csv", "uid,text\none.v2,x\ntwo,y\n")
    found = open_entries(opened(tmp_path, columns="video=uid").entries("test"))
    [one], [error] = found.clips.values(), found.errors.values()
    assert one.path.name == "one.v2.mp4" and "row 3: two could be two.MOV or two.mp4" in str(error)


def test_how2sign_as_its_download_script_leaves_it(tmp_path, capsys):
    top, header = (
        tmp_path / "How2Sign",
        "VIDEO_NAME\tSENTENCE_NAME\tSTART_REALIGNED\tEND_REALIGNED\tSENTENCE\n",
    )
    for split in ("train", "val"):
        table = f"{header}-{split}\t-{split}_0\t0.2\t0.6\tHi.\nabsent\t{split}_1\t7\t9\tBye.\n"
        put(
            top
            / f"sentence_level/{split}/text/en/raw_text/re_aligned/how2sign_realigned_{split}.csv",
            table,
        )
        clip(top / f"video_level/{split}/rgb_front/raw_videos/-{split}.mp4", 20)
        for name in (f"-{split}_0", f"{split}_1"):
            clip(top / f"sentence_level/{split}/rgb_front/raw_videos/{name}.mp4", 3)
    assert listed(opened(tmp_path), "dev") == [("-val_0", 10, "Hi."), ("val_1", 3, "Bye.")]
    assert "1 of 2 clips are cut from the whole videos" in capsys.readouterr().err
    assert [T for _, T, _ in listed(opened(top, frames=str(top / "sentence_level")), "train")] == [
        3,
        3,
    ]
    assert "0 of 2 clips are cut" in capsys.readouterr().err


def test_uni_signs_labels(tmp_path):
    labels = {"S1": {"name": "S1", "gloss": [], "text": "你好", "video_path": "S1.mp4"}}
    (tmp_path / "labels.dev").write_bytes(gzip.compress(pickle.dumps(labels)))
    clip(tmp_path / "sentence-crop/S1.mp4", 3)
    assert listed(opened(tmp_path), "dev") == [("S1", 3, "你好")]


@pytest.mark.parametrize(
    "table, advice, mended, flags",
    [
        ("video,text\nframes,well, yes", "put quotes around", 'video,text\nframes,"well, yes"', []),
        (
            "video,text,by\nframes,well, yes\nb,no",
            "fill each row",
            'video,text,by\nframes,"well, yes",\nb,no,',
            [],
        ),
        (
            'video,text\nframes,"Hi" she said',
            "double it, and quote its cell",
            'video,text\nframes,"""Hi"" she said"',
            [],
        ),
        ("video,text,text\nframes,a,b", "rename one", "video,text,gloss\nframes,a,b", []),
        (
            "id,words\nframes,a",
            "--columns video=A,text=B",
            None,
            ["--columns", "video=id,text=words"],
        ),
        ("video,start,end,text\nframes,0,1,a", "need --fps", None, ["--fps", 2]),
        (
            "video,Start (s),stop,text\nb,0,0.04,a",
            "start=A,end=B",
            None,
            ["--columns", "start=Start (s),end=stop"],
        ),
        (
            "video,start,duration,text\nb,7,1,a",
            "or start=,end=",
            None,
            ["--columns", "start=,end="],
        ),
        ("video,text\ntwo,a", "could be two.mov or two.mp4; name one", "video,text\ntwo.mov,a", []),
    ],
)
def test_the_advice_on_a_table_works(tmp_path, table, advice, mended, flags):
    clip(tmp_path / "frames"), clip(tmp_path / "b.mp4"), clip(tmp_path / "two.mp4")
    shutil.copy(tmp_path / "two.mp4", tmp_path / "two.mov")
    put(tmp_path / "test.csv", table)
    assert advice in refusal(check, "--data", tmp_path)
    put(tmp_path / "test.csv", mended or table)
    call(check, "--data", tmp_path, *flags)


@pytest.mark.parametrize(
    "cell",
    [
        *("00:01-00:02", "1.04-1.92", '"[3.4, 5.0]"', "00:00:03.4", "1-2", "1s to 2s", "0m3s"),
        *("0 days 00:00:01.500000", "2_3", "2 3", '"2.5, 3"', '"[{""start"": 2, ""end"": 3}]"'),
        *('"(np.float64(3.0), np.float64(5.0))"', "[3. 5.]", "3 to 5 seconds", "3.0:5.0", "3s-5s"),
        *("from 0:03 to 0:05", '"tensor([3., 5.], dtype=torch.float64)"', '"[[3,5]]"'),
        '"2,5s to 4,5s"',
    ],
)
def test_a_column_of_ranges_is_never_passed_over(tmp_path, cell):
    put(tmp_path / "test.csv", f"video,when,text\na.mp4,{cell},rain\n")
    assert "has a column when" in refusal(check, "--data", tmp_path)


@pytest.mark.parametrize(
    "column", ["clip_start", "verse_start", "Start(s)", "offset", "from", "t_end", "xmin", "von"]
)
def test_a_column_of_times_is_never_passed_over(tmp_path, capsys, column):
    clip(tmp_path / "a.mp4", 50)
    put(tmp_path / "test.csv", f"video,{column},to,text\na.mp4,1,2,rain\n")
    assert f"has a column {column.lower()}; give --columns" in refusal(check, "--data", tmp_path)
    [row] = listing(capsys, "--data", tmp_path, "--columns", f"start={column},end=to")
    assert row[2] == "25"


@pytest.mark.parametrize(
    "start, length", [("timestamp", "duration"), ("t0", "dur"), ("ss", "t"), ("anfang", "dauer")]
)
def test_a_start_and_a_length_are_never_passed_over(tmp_path, start, length):
    put(tmp_path / "test.csv", f"video,{start},{length},text\na.mp4,3,2,rain\n")
    assert f"has a column {start}" in refusal(check, "--data", tmp_path)


@pytest.mark.parametrize("cell", ["01.05.2020", "1 May 2020", "720x1280", "signer_1/take_2", "5-3"])
def test_two_other_numbers_are_no_range(tmp_path, capsys, cell):
    clip(tmp_path / "a.mp4", 5)
    put(tmp_path / "test.csv", f"video,note,text\na.mp4,{cell},rain\n")
    assert listing(capsys, "--data", tmp_path) == [["test", "a.mp4", "5", "rain"]]


def test_a_length_is_not_taken_for_an_end(tmp_path):
    put(tmp_path / "test.csv", "video,start,duration,text\na.mp4,1,2,rain\n")
    assert "holds lengths" in refusal(check, "--data", tmp_path, "--columns", "end=duration")


def test_a_table_to_translate_lists_a_whole_video_once(tmp_path):
    put(tmp_path / "a.csv", "video,at\na.mp4,0\na.mp4,3\n")
    with pytest.raises(UserError, match="both list the whole of a.mp4"):
        entries_in(str(tmp_path / "a.csv"), None, DataOptions())


def test_times_say_whether_they_mean_a_video_or_its_frames(tmp_path, capsys):
    clip(tmp_path / "a.mp4", 50), clip(tmp_path / "a", 20)
    flags = ["--data", tmp_path, "--fps", 10]
    put(tmp_path / "test.csv", "video,start,end,text\na,1,2,rain\n")
    assert "could be a/ or a.mp4" in refusal(check, *flags)
    capsys.readouterr()
    put(tmp_path / "test.csv", "video,start,end,text\na/,1,2,rain\na.mp4,1,2,rain\n")
    assert [row[2] for row in listing(capsys, *flags)] == ["10", "25"]


@pytest.mark.parametrize("other", ["whole", "0.5-3.0"])
def test_one_exact_range_is_enough(tmp_path, other):
    put(tmp_path / "test.csv", f"video,when,text\na.mp4,1.5-3.0,rain\nb.mp4,{other},snow\n")
    assert "has a column when" in refusal(check, "--data", tmp_path)


def test_times_are_noticed_beside_a_row_that_has_none(tmp_path):
    put(tmp_path / "test.csv", "video,von,bis,text\na.mp4,1,2,rain\nb.mp4,,,snow\n")
    assert "has a column von" in refusal(check, "--data", tmp_path)


def test_times_are_noticed_in_rows_that_leave_out_their_last_cell(tmp_path):
    clip(tmp_path / "a.mp4", 50)
    put(tmp_path / "test.tsv", "video\ttext\tstart_time\tend_time\tnote\na.mp4\train\t1\t2\n")
    assert "has a column start_time" in refusal(check, "--data", tmp_path)


def test_columns_that_only_sound_like_times(tmp_path, capsys):
    clip(tmp_path / "a.mp4", 5)
    put(tmp_path / "test.csv", "video,gender,from,weekend,text\na.mp4,1,Berlin,0,rain\n")
    assert listing(capsys, "--data", tmp_path) == [["test", "a.mp4", "5", "rain"]]


def test_one_whole_video_cannot_have_two_sentences(tmp_path):
    clip(tmp_path / "a.mp4", 50)
    put(tmp_path / "test.csv", "video,anfang,text,count\na.mp4,0,rain,1\n./a.mp4,1,snow,2\n")
    message = refusal(check, "--data", tmp_path, "--list")
    assert "row 2 and test.csv row 3 give the whole of ./a.mp4 two sentences" in message
    call(check, "--data", tmp_path, "--columns", "start=anfang,end=count")


@pytest.mark.parametrize("times, frames", [("-1,1", "25"), ("1.2,-1", "20"), (",", "50")])
def test_one_empty_time_is_refused_and_minus_one_is_the_videos_own(tmp_path, capsys, times, frames):
    clip(tmp_path / "a.mp4", 50)
    put(tmp_path / "test.csv", f"video,start,end,text\na.mp4,{times},rain\n")
    assert listing(capsys, "--data", tmp_path)[0][2] == frames
    if "-1" in times:
        put(tmp_path / "test.csv", f"video,start,end,text\na.mp4,{times.replace('-1', '')},rain\n")
        assert "row 2: one of its two times is empty" in refusal(check, "--data", tmp_path)


def test_clips_in_folders_by_split_and_signer(tmp_path, capsys):
    for name, T in {"test/P/t1": 2, "test/Q/t2": 3, "train/P/t1": 4, "train/P/t3": 5}.items():
        clip(tmp_path / f"video/{name}.mp4", T)
    put(tmp_path / "label/test.csv", "Id,Sentence\nt1,rain\nt2,snow\n")
    flags = ["--data", tmp_path, "--frames", tmp_path / "video"]
    flags += ["--columns", "video=Id,text=Sentence"]
    assert [row[1:3] for row in listing(capsys, *flags)] == [["t1", "2"], ["t2", "3"]]

    put(tmp_path / "label/test.csv", "Id,Sentence\nt1,rain\nt3,snow\n")
    assert "t3 is missing" in refusal(check, *flags)  # the one in train/ is another
    clip(tmp_path / "video/test/Q/t1.mp4")
    assert "row 2: t1 could be" in refusal(check, *flags)


def test_the_videos_of_another_split_never_stand_in_for_missing_ones(tmp_path):
    clip(tmp_path / "studio/0.mp4")
    put(tmp_path / "train.csv", "video,text\n0.mp4,rain\n")
    put(tmp_path / "test.csv", "video,text\n0.mp4,snow\n")
    with pytest.raises(UserError, match=r"test\.csv row 2 or of train\.csv row 2"):
        opened(tmp_path).entries("test")

    clip(tmp_path / "studio/1.mp4")
    put(tmp_path / "test.csv", "video,text\n1.mp4,snow\n")
    assert [entry.path.name for entry in opened(tmp_path).entries("test")] == ["1.mp4"]


@pytest.mark.parametrize(
    "name, content, kind",
    [
        ("metadata.jsonl", '{"file_name": "a.mp4", "text": "rain"}\n', "JSON"),
        ("all.json", '[\n  {\n    "video": "a.mp4",\n    "text": "rain"\n  }\n]', "JSON"),
        ("a.srt", "1\n00:00:00,000 --> 00:00:01,500\nrain\n", "subtitles"),
        ("a.vtt", "WEBVTT\n\n00:00.000 --> 00:01.500\nrain\n", "subtitles"),
        ("a.eaf", '<?xml version="1.0"?>\n<ANNOTATION_DOCUMENT>\n', "XML, as ELAN's"),
    ],
)
def test_another_format_is_named(tmp_path, name, content, kind):
    put(tmp_path / name, content)
    message = refusal(check, "--data", tmp_path / name)
    assert f"holds {kind}" in message and "make a CSV table" in message
    assert "--columns" not in message


def test_a_folder_is_listed_and_read_once_for_all_its_ranges(tmp_path, monkeypatch):
    clip(tmp_path / "long", 40)
    rows = "".join(f"long,{n},{n + 1},rain\n" for n in range(20))
    put(tmp_path / "test.csv", f"video,start,end,text\n{rows}")
    corpus = opened(tmp_path, fps=2)
    corpus.entries("test")  # which looks through the folders for tables
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))

    parts = corpus.clips(["test"])
    frames = [frame for part in parts for frame in read_frames(part)]
    assert listings.count(tmp_path / "long") == 2  # for the frames, and for their checksum
    assert np.array_equal(frames, list(read_frames(*open_clips([tmp_path / "long"]))))


@pytest.mark.parametrize("column", ["startFrame", "start_ms", "Start (ms)"])
def test_frame_numbers_and_milliseconds_are_not_taken_for_seconds(tmp_path, column):
    clip(tmp_path / "a.mp4", 60)
    put(tmp_path / "test.csv", f"video,{column},to,text\na.mp4,1,2,rain\n")
    assert "has a column start" in refusal(check, "--data", tmp_path)
    flags = ["--data", tmp_path, "--columns", f"start={column},end=to"]
    assert "times must be seconds" in refusal(check, *flags)


def test_other_numbers_are_no_times(tmp_path, capsys):
    clip(tmp_path / "a.mp4", 5), clip(tmp_path / "b.mp4", 6)
    table = "id,frames,width,height,video,text,duration\n"
    table += "1,5,210,260,a,rain,0:00.20\n2,6,210,260,b,snow,0:00.24\n"
    put(tmp_path / "test.csv", table)
    assert len(listing(capsys, "--data", tmp_path)) == 2
    put(tmp_path / "test.csv", "video,when,text\na,00:10-00:12,rain\n")
    assert "has a column when" in refusal(check, "--data", tmp_path)


def test_each_frame_in_two_formats(tmp_path):
    for kind in ("png", "jpg"):
        synthetic.write_clip(tmp_path / kind, 2, 16, 16, kind, 0)
    shutil.copytree(tmp_path / "jpg", tmp_path / "png", dirs_exist_ok=True)
    with pytest.raises(UserError, match="same frame in two formats"):
        open_clips([tmp_path / "png"])


def test_a_missing_clip_that_is_listed_twice_is_reported_as_both(tmp_path, capsys):
    put(tmp_path / "train.csv", "video,text\ngone,rain\n")
    put(tmp_path / "dev.csv", "video,text\ngone,rain\n")
    refusal(check, "--data", tmp_path)
    printed = "".join(capsys.readouterr())
    assert "is missing" in printed and "in two splits" in printed


def test_how2signs_table_under_another_name_still_says_which_clips_are_cut(tmp_path, capsys):
    header = "VIDEO_NAME\tSENTENCE_NAME\tSTART_REALIGNED\tEND_REALIGNED\tSENTENCE"
    put(tmp_path / "train.csv", f"{header}\nwhole\tpart\t1.0\t2.0\train\n")
    clip(tmp_path / "part.mp4")
    assert listed(opened(tmp_path), "train") == [("part", 2, "rain")]
    assert "0 of 1 clips are cut from the whole videos" in capsys.readouterr().err


def test_a_mark_for_a_missing_value_is_no_sentence(tmp_path):
    clip(tmp_path / "a")
    put(tmp_path / "train.csv", "video,text\na,#N/A\n")
    assert "the sentence for a is missing" in refusal(check, "--data", tmp_path)


@pytest.mark.parametrize("folder", ["training", "train_videos", "val2017"])
def test_a_clip_is_not_taken_from_another_splits_folder(tmp_path, capsys, folder):
    clip(tmp_path / folder / "001.mp4", 5)
    put(tmp_path / "test.csv", "video,text\n001.mp4,rain\n")
    assert "is missing" in refusal(check, "--data", tmp_path, "--quick")
    clip(tmp_path / "test_videos/001.mp4", 7)
    assert listing(capsys, "--data", tmp_path)[-1] == ["test", "001.mp4", "7", "rain"]


@pytest.mark.parametrize(
    "header, first, second",
    [("in,out", "1,2", "0,-1"), ("in,out", "1,2", "0,?"), ("start,end,t0,t1", ",,1,2", ",,0,1")],
)
def test_times_are_noticed_beside_cells_without_any(tmp_path, header, first, second):
    put(tmp_path / "test.csv", f"video,{header},text\na.mp4,{first},rain\nb.mp4,{second},snow\n")
    assert "has a column" in refusal(check, "--data", tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        "video,at,text,len\na.mp4,2,rain,1\n",
        "video,first_frame,text\na.mp4,2,rain\n",
        "video,t1,text,t2\na.mp4,1,rain,2\n",
        "video,in,who,out,text\na.mp4,1,anna,2,rain\n",
    ],
)
def test_columns_of_times_need_not_be_side_by_side(tmp_path, table):
    put(tmp_path / "test.csv", table)
    assert "start=A,end=B" in refusal(check, "--data", tmp_path)


def test_rows_that_are_marked_test_are_not_trained_on(tmp_path, capsys):
    clip(tmp_path / "a.mp4", 2), clip(tmp_path / "b.mp4", 3)
    put(tmp_path / "train.csv", "video,text,split\na.mp4,rain,train\nb.mp4,snow,test\n")
    assert "row 3 is marked test" in refusal(check, "--data", tmp_path)
    assert len(listing(capsys, "--data", tmp_path, "--columns", "split=")) == 2


def test_each_split_may_count_its_clips_anew(tmp_path, capsys):
    for split, T in (("train", 2), ("dev", 3)):
        clip(tmp_path / split / "1.mp4", T)
        put(tmp_path / f"{split}.csv", f"video,text\n1.mp4,rain in {split}\n")
    call(check, "--data", tmp_path)
    assert "No problems" in "".join(capsys.readouterr())


def test_each_folder_has_the_rate_of_its_row(tmp_path, capsys):
    clip(tmp_path / "a", 60), clip(tmp_path / "b.mp4", 50)
    rows = ["a,0,1,rain,10", 'a,1,2,snow,"12,0"', "a,0,2,sun,30000/1001", "b.mp4,0,1,fog,unknown"]
    put(tmp_path / "test.csv", "\n".join(["video,start,end,text,FPS", *rows]))
    assert [row[2] for row in listing(capsys, "--data", tmp_path)] == ["10", "12", "60", "25"]

    flags = ["--data", tmp_path, "--fps", 10]
    assert "row 3 has 12 frames a second, and --fps is 10" in refusal(check, *flags)
    capsys.readouterr()
    ignoring = listing(capsys, *flags, "--columns", "fps=")
    assert [row[2] for row in ignoring] == ["10", "10", "20", "25"]


@pytest.mark.parametrize("rate", ["fast", "0", "0/0", "-25", "nan"])
def test_a_rate_that_is_no_number_is_refused(tmp_path, rate):
    clip(tmp_path / "a")
    put(tmp_path / "test.csv", f"video,text,fps\na,rain,{rate}\n")
    assert f"row 2: '{rate}' is no frame rate" in refusal(check, "--data", tmp_path)


def test_a_path_with_a_folder_is_looked_for_further_down(tmp_path, capsys):
    clip(tmp_path / "videos/anna/1.mp4", 3), clip(tmp_path / "videos/ben/1.mp4", 5)
    put(tmp_path / "test.csv", "video,text\nben/1.mp4,rain\nanna\\1,snow\n")
    assert [row[2] for row in listing(capsys, "--data", tmp_path)] == ["5", "3"]


def test_a_missing_video_needs_no_rate(tmp_path):
    clip(tmp_path / "a.mp4")
    put(tmp_path / "test.csv", "video,text,fps\na.mp4,rain,25\nb.mp4,snow,0.0\n")
    assert listed(opened(tmp_path, skip_bad_clips=True), "test") == [("a.mp4", 2, "rain")]
