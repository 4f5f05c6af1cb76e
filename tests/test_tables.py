import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.errors import UserError
from support.reading.table_header import Wanted
from support.reading.tables import read_table

ROWS = [["a.mp4", "NA"], ["b.mp4", "007"], ["c.mp4", 'so, "yes"; or | no'], ["d.mp4", "你好"]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "train.csv"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            (row.where, [row.cells["video"], row.cells["text"]])
            for row in read_table(path, Wanted([{"video": "video", "text": "text"}]))
        ]

    return read


@given(
    separator=st.sampled_from(",;\t|"),
    start=st.sampled_from(["", "\ufeff", "My clips, 2026\n\n", "sep=;\n", "\ufeffvideo list\n"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([["video", "text"], ["VIDEO", "Text"], [" video ", " text"]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    empty=st.sampled_from([[], [[]], [["", "", ""]]]),
    order=st.permutations(range(3)),
    text=st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(
        str.strip
    ),
)
def test_tables_as_people_save_them(
    read, separator, start, ending, header, quoting, empty, order, text
):
    rows, content = [*ROWS, ["e.mp4", text]], io.StringIO()
    writer = csv.writer(
        content,
        delimiter=separator,
        lineterminator=ending,
        quoting=csv.QUOTE_ALL if "\n" in text else quoting,
    )
    for row in [[*header, "signer"], *([*row, "x"] for row in rows)]:
        writer.writerows([[row[i] for i in order], *empty])
    assert [cells for _, cells in read(start + content.getvalue())] == [
        [a, b.strip()] for a, b in rows
    ]


def test_rows_are_numbered_as_in_the_file(read):
    assert read('title\nvideo,text\n\na, "two\nlines" \nb,say "hi"\n') == [
        ("train.csv row 4", ["a", "two\nlines"]),
        ("train.csv row 6", ["b", 'say "hi"']),
    ]


@pytest.mark.parametrize(
    "content, cause",
    [
        ("video,text\na,süß\n".encode("cp1252"), "save it as UTF-8"),
        ("video,text\na,b\n".encode("utf-16"), "save it as UTF-8"),
        ("file,text\na,b\n", "columns video and text"),
        ("", "columns video and text"),
        ("video,text,Text\na,b,c\n", "two columns called text"),
        ("video,text\na,well, yes\n", "row 2 has more cells"),
        (
            "video,text,signer\na,Hello, how are you?\nb,Fine.\n",
            "may have cut the sentence in train.csv row 2",
        ),
        (
            "video,text,signer\na,Fine.\nb,Hello, how are you?\n",
            "may have cut the sentence in train.csv row 3",
        ),
        ("video\ttext\na\tA sentence that\nwas wrapped.\n", "row 3 has fewer cells"),
        ('video,text\na,"open\nb,fine\n', "row 2: a quote"),
        ('video,text\na,fine\nb,"Hi" she said\n', "row 3: a quote"),
    ],
)
def test_what_is_ambiguous_is_refused(read, content, cause):
    with pytest.raises(UserError, match=cause):
        read(content)


@pytest.mark.parametrize(
    "content", ["video,text,note\na,b\nc,d\n", "video\ttext\tnote\na\tb\tx\nc\td\n"]
)
def test_short_rows_that_can_cut_no_sentence_are_read(read, content):
    assert [cells for _, cells in read(content)] == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(
    "rows",
    [
        "a.mp4,Hello, how are you?,\nb.mp4,It rains.,ok\n",
        "a.mp4,Hello, how are you?\nb.mp4,It rains.,\n",
        "a.mp4,It costs 1,000.,\nb.mp4,It rains.,\n",
    ],
)
def test_an_empty_column_hides_no_part_of_a_sentence(read, rows):
    with pytest.raises(UserError, match="cut the sentence in train.csv row 2"):
        read("video,text,notes\n" + rows)


def test_every_comma_may_have_a_space_after_it(read):
    assert read("video,text,notes\na.mp4, Hello, dark\n")[0][1] == ["a.mp4", "Hello"]


@given(order=st.permutations(range(5)), separator=st.sampled_from([",", ", ", ";", "\t", "|"]))
def test_no_row_is_lost_when_a_table_is_shuffled(read, order, separator):
    lines = [f"video{separator}text\n", *(f"{n}.mp4{separator}it rains\n" for n in range(4))]
    content = "".join(lines[i] for i in order)
    if order[0] == 0:
        assert len(read(content)) == 4
    else:
        with pytest.raises(UserError, match="row 1 looks like data"):
            read(content)


def test_a_second_header_in_another_order_is_refused(read):
    with pytest.raises(UserError, match="row 3 is a second header"):
        read("video,text\na.mp4,rain\ntext,video\nsnow,b.mp4\n")


def test_rows_that_are_all_short_hide_no_part_of_a_sentence(read):
    with pytest.raises(UserError, match="cut the sentence in train.csv row 2"):
        read("video,text,signer,notes\na.mp4,It costs 1,000.\n")


@pytest.mark.parametrize("other", ['He said "no" to it.', '"No," he said.', '"It goes on'])
def test_cells_that_were_only_joined_with_tabs_keep_their_quotes(read, other):
    rows = [["a", '"It rains."'], ["b", other], ["c", 'and ends."']]
    content = "".join(f"{name}\t{text}\n" for name, text in [["video", "text"], *rows])
    assert [cells for _, cells in read(content)] == rows


def test_a_spreadsheets_quotes_between_tabs_are_no_text(read):
    assert read('video\ttext\na\t"Yes, it rains."\n')[0][1] == ["a", "Yes, it rains."]
