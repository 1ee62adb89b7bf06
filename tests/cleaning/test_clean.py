"""`bertjax clean`, on text with planted faults."""

import gzip
import json
import random
import shutil

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax import clean
from bertjax.cleaning import parts, passes, words
from bertjax.data.corpus import blocks, sources, store_writer
from bertjax.errors import UserError
from bertjax.system import cli

ENGLISH = """the of and to was that with his her they from which have were there been would their people house
morning river through because little before against between children country nothing thought always walked""".split()
GERMAN = """der die und das nicht sich mit dem auch eine wurde nach werden über zwischen Menschen Haus Morgen
Fluss durch weil klein gegen Kinder Land nichts dachte immer ging schon wieder vielleicht zurück""".split()
BANNER = "<script>We use cookies</script> to improve this site."


def document(number, vocabulary=ENGLISH, lines=4, space=" "):
    generator = random.Random(number)
    return "\n".join(space.join(generator.choices(vocabulary, k=25)) + "." for _ in range(lines))


def nearly(text, space=" "):
    """The text with its first and last words changed, in capitals."""
    return f"new{space}{text[3:-5]}{space}end".upper()


def write(file, texts):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def kept_in(folder):
    lines = [
        line for file in sorted(folder.glob("documents/*")) for line in gzip.decompress(file.read_bytes()).splitlines()
    ]
    return [json.loads(line)["text"] for line in lines]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def run(capfd, monkeypatch):
    monkeypatch.setenv("BERTJAX_CORES", "1")

    def run(corpus, output, *flags):
        code = cli.run(clean.main, list(map(str, ["--corpus", corpus, "--output", output, *flags])))
        return code, capfd.readouterr().err

    return run


@pytest.fixture
def cleaned(run, tmp_path):
    """Cleans some texts. Returns those that were kept, and the report."""

    def cleaned(texts, *flags):
        code, log = run(write(tmp_path / "in.jsonl", texts), tmp_path / "out", *flags)
        assert code == 0, log
        report = json.loads((tmp_path / "out/report.json").read_text())
        assert report["read"] == len(texts) == report["kept"] + sum(report["dropped"].values())
        return kept_in(tmp_path / "out"), report

    return cleaned


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(parts, "SMALLEST_BYTES", 4000)
    monkeypatch.setattr(store_writer, "GROUP_BYTES", 30_000)


@pytest.fixture
def crawl(tmp_path, small_parts):
    """Three files in which many documents come again, and all have a banner."""
    for file in range(3):
        write(tmp_path / f"crawl/{file}.jsonl", [f"{BANNER}\n{document(40 * file + index)}" for index in range(60)])
    return tmp_path / "crawl"


def test_copies_near_copies_and_boilerplate_go_and_nothing_else(cleaned, tmp_path):
    good = [document(number) + "\n“No.”" for number in range(30)]
    dirty = [f"{BANNER}\n{text}" for text in good]
    kept, report = cleaned([*dirty, *[dirty[0]] * 12, *(nearly(text) for text in dirty[:5]), BANNER])
    assert kept == good
    assert (
        report["dropped"] == {"copy": 12, "near_copy": 5, "only_repeated_lines": 1} and report["repeated_lines"] == 31
    )
    page = (tmp_path / "out/dropped.html").read_text()
    assert "We use cookies" in page and "<script>" not in page


def test_a_text_with_many_near_copies_is_not_taken_for_boilerplate(cleaned):
    kept, _ = cleaned([f"{document(0)}\nComment {number}" for number in range(20)])
    assert kept == [f"{document(0)}\nComment 0"]


def test_scripts_without_spaces_have_near_copies_and_vowel_signs_tell_words_apart(cleaned):
    chinese = [document(number, [chr(0x4E00 + code) for code in range(300)], space="") for number in range(5)]
    consonants = [first + "{}" + second for first in "कगतपमर" for second in "नलसद"]
    hindi = [document(0, [word.format(sign) for word in consonants]) for sign in "ािीुे"]
    kept, report = cleaned([*chinese, *hindi, *(text[:-2] + "好" for text in chinese)])
    assert kept == [*chinese, *hindi] and report["dropped"] == {"near_copy": 5}


@given(st.text(st.characters(max_codepoint=127)))
def test_the_quick_way_to_asciis_words_gives_the_same(text):
    assert [*words.words_of(text), "é"] == words.words_of(text + " é")


def test_one_language_is_kept_whatever_its_menus_are_in(cleaned):
    german = [document(number, GERMAN) for number in range(5)]
    menus = "Home\nAbout us\nContact the editors\nSign in\n"
    kept, report = cleaned([document(0), *german[:4], menus + german[4], document(1)], "--language", "DE-at")
    assert kept == [*german[:4], menus + german[4]] and report["other_languages"] == {"en": 2}


def test_a_short_text_goes_only_if_its_language_is_sure(cleaned):
    kept, _ = cleaned([document(0), "April 3", "Das ist leider nicht möglich, sagte sie."], "--language", "en")
    assert kept == [document(0), "April 3"]


def test_web_rules_drop_junk_and_take_their_limits_from_the_corpus(cleaned):
    long_words = [word * 3 for word in GERMAN]  # The English limit on a word's length would drop them all.
    good = [document(number, long_words) for number in range(40)]
    junk = {
        "too_short": "Page not found.",
        "own_lines_repeated": "\n".join([document(50, long_words, lines=1)] * 5),
        "one_phrase": "buy cheap watches " * 30 + ".",
        "few_stops": document(51, long_words).replace(".", ""),
        "few_letters": document(52, [*long_words[:8], *map(str, range(1000, 1030))]),
    }
    kept, report = cleaned([*good, *junk.values()], "--web")
    assert kept == good and report["dropped"] == dict.fromkeys(junk, 1)


LONG, SHORT = document(3).split("\n")[1], " ".join(document(4).split()[30:39])
TEST_FILES = {
    "a.txt": f"\ufeff{LONG.upper()}\r\n\r\n{SHORT}\r\nthe river",
    "a.csv": f'Results\nLabel;Frage\n1;"{LONG}"\n0;{SHORT}',
    "a.tsv": f"7\t{LONG}\tyes\n8\t{SHORT}\tno",
    "a.json": json.dumps({"data": [{"paragraphs": [{"context": LONG, "qas": [{"question": SHORT}]}]}]}, indent=1),
    "a.jsonl": f"{json.dumps({'tokens': LONG.split()})}\n{json.dumps({'q': SHORT, 'label': 1})}",
    "a.conll": "\n".join("".join(f"{word} O\n" for word in text.split()) for text in (LONG, SHORT)),
    "a.xlsx": None,
}


@pytest.mark.parametrize("name", TEST_FILES)
def test_documents_that_overlap_a_test_file_of_any_kind_go(name, cleaned, tmp_path):
    if name.endswith(".xlsx"):
        workbook = openpyxl.Workbook()
        workbook.active.append([1, LONG])
        workbook.create_sheet().append([SHORT, None, 2])
        workbook.save(tmp_path / name)
    else:
        (tmp_path / name).write_bytes(TEST_FILES[name].encode())
    texts = [document(number) for number in range(6)]
    kept, report = cleaned(texts, "--exclude", tmp_path / name)
    assert kept == [*texts[:3], texts[5]] and report["dropped"] == {"test_overlap": 2}


@pytest.mark.parametrize("lines", [1, 4, 9])
def test_a_document_stays_whole_where_a_part_ends_inside_it(lines, small_parts, run, tmp_path):
    texts = [document(number, lines=lines) for number in range(100)]
    (tmp_path / "in.txt").write_text("\n\n".join([*texts, *texts[::-1]]))
    assert run(tmp_path / "in.txt", tmp_path / "out")[0] == 0
    assert kept_in(tmp_path / "out") == texts and len(list(tmp_path.glob("out/documents/*"))) > 2


def test_a_text_with_no_breaks_is_cut_and_loses_nothing(small_parts, run, tmp_path):
    (tmp_path / "in.txt").write_text(text := document(0, lines=200))
    assert run(tmp_path / "in.txt", tmp_path / "out")[0] == 0
    assert "\n".join(kept_in(tmp_path / "out")) == text


def test_three_shares_and_two_cores_give_what_one_job_does(crawl, run, tmp_path, monkeypatch):
    before = contents(crawl)
    assert run(crawl, tmp_path / "one", "--web")[0] == 0
    assert kept_in(tmp_path / "one") == [document(number) for number in range(140)]
    for share in ("2/3", "0/3", "0/3"):
        assert run(crawl, tmp_path / "three", "--web", "--shard", share)[0] == 0
    with pytest.raises(UserError, match="has not finished"):
        sources.open_sources(str(tmp_path / "three"), sources.Reading())
    monkeypatch.setenv("BERTJAX_CORES", "2")
    assert run(crawl, tmp_path / "three", "--web", "--shard", "1/3")[0] == 0
    assert "finished already" in run(crawl, tmp_path / "three", "--web")[1]
    assert contents(tmp_path / "three") == contents(tmp_path / "one") and contents(crawl) == before


@pytest.mark.parametrize("step", ["_screen_part", "_write_part"])
def test_an_interrupted_cleaning_goes_on_where_it_stopped(step, crawl, run, tmp_path, monkeypatch):
    assert run(crawl, tmp_path / "whole")[0] == 0
    work, done = getattr(passes, step), []

    def interrupted_once(*arguments):
        done.append(arguments[-1][0])
        if len(done) == 6:
            raise KeyboardInterrupt
        return work(*arguments)

    monkeypatch.setattr(passes, step, interrupted_once)
    assert [run(crawl, tmp_path / "out")[0] for _ in range(2)] == [130, 0]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole") and len(done) == len(set(done)) + 1


def test_the_result_is_a_corpus_of_the_kept_documents_alone(cleaned, tmp_path):
    kept, _ = cleaned([document(0), document(0), "Half a pair \ud83d here."])
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    for folder in (tmp_path / "out", copy):
        assert " ".join(sources.sample_text(str(folder))) == " ".join(kept).replace("\n", " ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--language klingon", "not a language that the identifier knows"),
        ("--language fi", "In another language, mostly en"),
        ("--exclude CORPUS", "test_overlap: 5"),
        ("--exclude SHORT", "no text of 8 words"),
        ("--exclude missing.csv", "does not exist"),
        ("--shard 3/3", "not I/N"),
        ("--output INSIDE", "inside the corpus"),
        ("--output FULL", "never overwritten"),
    ],
)
def test_bad_requests_write_nothing(flags, message, run, tmp_path):
    corpus = write(tmp_path / "corpus/a.jsonl", map(document, range(5))).parent
    short = write(tmp_path / "full/short.jsonl", ["the river"])
    names = {"CORPUS": corpus, "SHORT": short, "INSIDE": corpus / "clean", "FULL": short.parent}
    before = contents(tmp_path)
    code, log = run(corpus, tmp_path / "out", *(names.get(word, word) for word in flags.split()))
    assert code == 1 and message in log and contents(tmp_path) == before


def test_another_cleaning_is_not_mixed_into_a_folder(crawl, run, tmp_path):
    assert run(crawl, tmp_path / "out", "--shard", "0/2")[0] == 0
    assert "another web" in run(crawl, tmp_path / "out", "--web")[1]
    write(crawl / "0.jsonl", [document(0)])
    assert "another corpus" in run(crawl, tmp_path / "out")[1]
