"""Downloads the public data that the guides and benchmarks use, about 200 MB.

    python benchmarks/fetch_data.py DATA [SET ...]

Each set keeps its makers' licence. A set that is already in DATA is left alone, so running this again resumes.
"""

import argparse
import bz2
import gzip
import http.client
import io
import json
import pathlib
import random
import re
import sys
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable
from xml.etree import ElementTree

Get = Callable[[str], bytes]  # Downloads an address, given without "https://".
Files = dict[str, bytes]  # By their paths within a set's folder.

_GITHUB = "raw.githubusercontent.com"
_GLUE = "dl.fbaipublicfiles.com/glue/data"
_XQUAD = f"{_GITHUB}/google-deepmind/xquad/master"


def wikipedia(get: Get) -> Files:
    """The first 3,041 articles of English Wikipedia, by its contributors (CC BY-SA).

    Wikimedia keeps no dump of late 2018, so this is the extraction on which the manual's figures were measured.
    """
    home = f"{_GITHUB}/JohanMadsen/02807_Project/34da4b9b1eddddaaaa4536850769bd72dac4162f/AA"
    rest = {f"wiki_{number:02}.bz2": bz2.compress(get(f"{home}/wiki_{number:02}")) for number in range(1, 50)}
    return {"wiki_00": get(f"{home}/wiki_00"), **rest}


def books(get: Get) -> Files:
    """Three novels in the public domain, from the Computational Stylistics Group."""
    home = f"{_GITHUB}/computationalstylistics/A_Small_Collection_of_British_Fiction/master/corpus"
    return {name: get(f"{home}/{name}") for name in ("ABronte_Agnes.txt", "Austen_Pride.txt", "Dickens_Hard.txt")}


def glue(get: Get) -> Files:
    """SST-2, STS-B, QQP and MRPC, as Wang and colleagues assembled them. Each has its own makers' terms."""
    files = {}
    for task, archive in {"SST-2": "SST-2", "STS-B": "STS-B", "QQP": "QQP-clean"}.items():
        with zipfile.ZipFile(io.BytesIO(get(f"{_GLUE}/{archive}.zip"))) as unpacked:
            files |= {f"{task}/{split}.tsv": unpacked.read(f"{task}/{split}.tsv") for split in ("train", "dev")}
    # GLUE's dev set of MRPC is a list of pairs in Microsoft's training file.
    header, *lines = get("dl.fbaipublicfiles.com/senteval/senteval_data/msr_paraphrase_train.txt").splitlines(True)
    dev_ids = {tuple(line.split()) for line in get(f"{_GLUE}/mrpc_dev_ids.tsv").splitlines()}
    for split in ("train", "dev"):
        own = [line for line in lines if (tuple(line.split(b"\t")[1:3]) in dev_ids) == (split == "dev")]
        files[f"MRPC/{split}.tsv"] = header + b"".join(own)
    return files


def squad(get: Get) -> Files:
    """SQuAD 1.1, by Rajpurkar and colleagues (CC BY-SA 4.0): its dev set, and the first 11 articles for training."""
    home = "rajpurkar.github.io/SQuAD-explorer/dataset"
    train = json.loads(get(f"{home}/train-v1.1.json"))
    return {
        "train-v1.1.head.json": json.dumps(train | {"data": train["data"][:11]}).encode(),
        "dev-v1.1.json.gz": gzip.compress(get(f"{home}/dev-v1.1.json")),
    }


def xquad(get: Get) -> Files:
    """XQuAD in English, by Artetxe, Ruder and Yogatama (CC BY-SA 4.0)."""
    return {"xquad.en.json": get(f"{_XQUAD}/xquad.en.json")}


def multilingual(get: Get) -> Files:
    """XQuAD's passages in Hindi, as a corpus."""
    articles = json.loads(get(f"{_XQUAD}/xquad.hi.json"))["data"]
    documents = ("\n".join(paragraph["context"] for paragraph in article["paragraphs"]) for article in articles)
    return {"hi.txt": ("\n\n".join(documents) + "\n").encode()}


def wnut17(get: Get) -> Files:
    """WNUT 2017's named entities, by Derczynski and colleagues (CC BY 4.0)."""
    names = ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated")
    return {name: get(f"{_GITHUB}/leondz/emerging_entities_17/master/{name}") for name in names}


def codah(get: Get) -> Files:
    """CODAH's first fold, by Chen and colleagues (ODC-By 1.0)."""
    home = f"{_GITHUB}/Websail-NU/CODAH/master/data/cv_split/fold_0"
    return {name: get(f"{home}/{name}") for name in ("train.tsv", "dev.tsv")}


def banking77(get: Get) -> Files:
    """Banking77's customer questions, by Casanueva and colleagues (CC BY 4.0)."""
    home = f"{_GITHUB}/PolyAI-LDN/task-specific-datasets/master/banking_data"
    return {name: get(f"{home}/{name}") for name in ("train.csv", "test.csv")}


def blimp(get: Get) -> Files:
    """The first 30 minimal pairs of each of BLiMP's 67 paradigms, by Warstadt and colleagues (CC BY 4.0)."""
    with zipfile.ZipFile(io.BytesIO(get("codeload.github.com/alexwarstadt/blimp/zip/refs/heads/master"))) as archive:
        names = sorted(name for name in archive.namelist() if re.fullmatch(r"[^/]+/data/[^/]+\.jsonl", name))
        lines = [line + b"\n" for name in names for line in archive.read(name).splitlines()[:30]]
    return {"blimp.jsonl.gz": gzip.compress(b"".join(lines))}


def ncbi_disease(get: Get) -> Files:
    """NCBI's disease corpus, by Doğan, Leaman and Lu (public domain), with its four categories as one."""
    home = f"{_GITHUB}/spyysalo/ncbi-disease/master/original-data"
    originals = {"train": "train/NCBItrainset", "dev": "devel/NCBIdevelopset", "test": "test/NCBItestset"}
    files = {}
    for split, original in originals.items():
        lines = []
        for abstract in get(f"{home}/{original}_corpus.txt").decode().strip().split("\n\n"):
            title, body, *mentions = abstract.splitlines()
            number, _, title = title.split("|", 2)
            spans = [[int(start), int(end), "Disease"] for _, start, end, *_ in map(str.split, mentions)]
            lines.append(json.dumps({"id": number, "text": f"{title} {body.split('|', 2)[2]}", "label": spans}) + "\n")
        files[f"{split}.jsonl.gz"] = gzip.compress("".join(lines).encode())
    return files


def german(get: Get) -> Files:
    """Novels of ELTeC (public domain), the GSD treebank by its annotators (CC BY-SA), and CLAMS's pairs (Apache-2.0).

    The manual's figures were measured on another extraction of these novels, and another sample of the pairs.
    """
    files = {}
    for number in range(1, 32):
        novel = ElementTree.fromstring(get(f"{_GITHUB}/COST-ELTeC/ELTeC-deu/master/level1/DEU{number:03}.xml"))
        chapters = [
            "\n".join(" ".join("".join(paragraph.itertext()).split()) for paragraph in part.findall("{*}p"))
            for part in novel.findall("{*}text/{*}body//*[{*}p]")
        ]
        name = "unseen" if number == 24 else f"novels/DEU{number:03}"
        files[f"{name}.txt.bz2"] = bz2.compress("\n\n".join(chapters).encode())
    for name in ("de_gsd-ud-dev.conllu", "de_gsd-ud-test.conllu"):
        files[f"{name}.gz"] = gzip.compress(get(f"{_GITHUB}/UniversalDependencies/UD_German-GSD/master/{name}"))
    lines = []
    for (
        kind
    ) in "long_vp_coord obj_rel_across_anim obj_rel_within_anim prep_anim simple_agrmt subj_rel vp_coord".split():
        listed = get(f"{_GITHUB}/aaronmueller/clams/master/de_evalset/{kind}.txt").decode()
        pairs = re.findall(r"^True\t(.*)\nFalse\t(.*)", listed, re.MULTILINE)
        for good, bad in random.Random(0).sample(pairs, min(len(pairs), 150)):
            lines.append(json.dumps({"sentence_good": good, "sentence_bad": bad, "UID": kind}) + "\n")
    return files | {"agreement.jsonl.gz": gzip.compress("".join(lines).encode())}


_FETCHES = (wikipedia, books, glue, squad, xquad, multilingual, wnut17, codah, banking77, blimp, ncbi_disease, german)
SETS = {fetch.__name__.replace("_", "-"): fetch for fetch in _FETCHES}


def save(files: Files, folder: pathlib.Path) -> None:
    """Writes a set aside and then puts it in place, so that a folder which exists is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        aside = pathlib.Path(scratch, folder.name)
        for name, content in files.items():
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (aside / name).write_bytes(content)
        aside.rename(folder)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=pathlib.Path, help="the folder to fill")
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"any of {', '.join(SETS)}; by default all")
    parser.add_argument("--mirror", default="https:/", help="a server that has each file as MIRROR/HOST/PATH")
    flags = parser.parse_args(arguments)
    if unknown := sorted(set(flags.sets) - SETS.keys()):
        parser.error(f"{unknown[0]} is not one of {', '.join(SETS)}")

    def get(address: str) -> bytes:
        print(f"  {address}")
        with urllib.request.urlopen(f"{flags.mirror}/{address}", timeout=60) as response:
            return response.read()

    failed = []
    for name in flags.sets or SETS:
        if (flags.data / name).exists():
            print(f"{name} is there already.")
            continue
        print(f"{name}: {SETS[name].__doc__.splitlines()[0]}")
        try:
            save(SETS[name](get), flags.data / name)
        except (OSError, ValueError, KeyError, zipfile.BadZipFile, http.client.HTTPException) as error:
            print(f"{name} could not be fetched: {error}", file=sys.stderr)
            failed.append(name)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
