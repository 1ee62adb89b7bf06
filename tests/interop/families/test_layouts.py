"""Tiny imitations of the folders of mmBERT, Ettin, CamemBERT and EuroBERT, whose tokenizers are unlike their families'.

They follow those models' descriptions. The released files have not been loaded.
"""

import json

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import bertjax
from bertjax import convert, vocab
from bertjax.text.rebuilding import BYTE_PIECES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peers = pytest.importorskip("support.families")

ENGLISH = [f"The {thing} stands by the {place}." for thing in ("mill", "house") for place in ("river", "road")] * 5
GERMAN = "Die Mühle steht am Fluss, und das Haus steht an der Straße.\n" * 20
TEXTS = ["The mill stands by the road.", "Die Mühle  am 日本"]


def with_template(tokenizer, first, last):
    ids = [(token, tokenizer.token_to_id(token)) for token in (first, last)]
    pair = f"{first} $A {last} $B {last}"
    tokenizer.post_processor = processors.TemplateProcessing(f"{first} $A {last}", pair, ids)
    return tokenizer


def mmbert():
    """Gemma's BPE: characters, with pieces for the bytes of any other."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    trainer = trainers.BpeTrainer(special_tokens=[*special, *BYTE_PIECES], show_progress=False)
    tokenizer.train_from_iterator(ENGLISH, trainer)
    content = json.loads(tokenizer.to_str())
    content["added_tokens"] = content["added_tokens"][: len(special)]
    roles = dict(zip(("pad_token", "sep_token", "cls_token", "unk_token", "mask_token"), special, strict=True))
    return with_template(Tokenizer.from_str(json.dumps(content)), "<bos>", "<eos>"), roles


def byte_level(pre_tokenizer):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(ENGLISH, trainer)
    return tokenizer


def ettin():
    """ModernBERT's: runs of spaces, special tokens and spare entries, all after the last piece."""
    tokenizer = byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False))
    tokenizer.normalizer = normalizers.NFC()
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
    tokenizer.add_tokens([AddedToken("  ")])
    tokenizer.add_special_tokens(list(roles.values()))
    tokenizer.add_tokens(["[unused0]", "[unused1]"])
    return with_template(tokenizer, "[CLS]", "[SEP]"), roles


def eurobert():
    """Llama 3's: whole words are looked up first, there is no unknown token, and the end token also pads."""
    words = pre_tokenizers.Split(Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+"), "isolated")
    tokenizer = byte_level(pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)]))
    tokenizer.model.ignore_merges = True
    first, last, mask = "<|begin_of_text|>", "<|end_of_text|>", "<|mask|>"
    tokenizer.add_special_tokens([first, last, mask, "<|reserved_special_token_0|>"])
    roles = {"bos_token": first, "eos_token": last, "pad_token": last, "mask_token": mask}
    return with_template(tokenizer, first, last), roles


def camembert():
    """Unigram, with entries that are never used around its padding token."""
    first = ["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED", "<s>", "</s>"]
    words = {f"▁{word}" for word in " ".join(ENGLISH).split()}
    pieces = [*first, *sorted({"▁", *words, *"".join(TEXTS).replace(" ", "")}), "<mask>"]
    return transformers.CamembertTokenizer(vocab=[(piece, -1.0) for piece in pieces]), None


ONE_BASE = {"global_rope_theta": 160000, "local_rope_theta": 160000, "position_embedding_type": "sans_pos"}
LAYOUTS = {
    "mmBERT": ("modernbert", mmbert, ONE_BASE, 280),
    "Ettin": ("modernbert", ettin, ONE_BASE | {"is_causal": False, "causal_mask": False}, 280),
    "EuroBERT": ("eurobert", eurobert, {"clf_pooling": "late"}, 280),
    "CamemBERT": ("camembert", camembert, {}, 32),
}


def logits_that_agree(folder):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    ours = bertjax.load(folder)
    assert ours.tokenizer.batch(TEXTS)["input_ids"].tolist() == batch["input_ids"].tolist()
    with torch.no_grad():
        return peers.open_export(folder)(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.numpy()


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_loads_goes_back_out_and_takes_another_vocabulary(name, command, tmp_path):
    family, make_tokenizer, fields, size = LAYOUTS[name]
    tokenizer, roles = make_tokenizer()
    if roles:
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)
    theirs = tmp_path / "theirs"
    peers.build(family, "ForMaskedLM", theirs, vocab_size=len(tokenizer), **fields)
    for file in ("vocab.txt", "tokenizer.json", "tokenizer_config.json"):
        (theirs / file).unlink()
    tokenizer.save_pretrained(theirs)
    expected = logits_that_agree(theirs)

    assert command(convert, theirs, tmp_path / "ours", "--to", "huggingface")[0] == 0
    np.testing.assert_array_equal(logits_that_agree(tmp_path / "ours"), expected)
    (tmp_path / "corpus.txt").write_text(GERMAN)
    for change in (["--trim", theirs], ["--replace", theirs, "--size", size]):
        new = tmp_path / change[0].strip("-")
        code, _, log = command(vocab, *change, "--corpus", tmp_path / "corpus.txt", "--output", new)
        assert code == 0, log
        logits_that_agree(new)
