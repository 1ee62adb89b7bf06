import csv
import random

import numpy as np
import pytest

from bertjax import probing
from bertjax.errors import UserError
from bertjax.probing import linear

CLASSES = {"cat": "NOUN", "mat": "NOUN", "sat": "VERB", "on": "ADP", "the": "DET"}


def word_lists(count, seed):
    generator = random.Random(seed)
    return [generator.choices(list(CLASSES), k=generator.randint(6, 9)) for _ in range(count)]


def write_treebank(file, sentences):
    lines = []
    for words in sentences:
        lines += [f"{n}\t{word}\t_\t{CLASSES[word]}\t_\t_\t0\tdep\t_\t_" for n, word in enumerate(words, 1)] + [""]
    file.write_text("\n".join(lines))


def write_table(file, rows, header=("text", "label")):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])


def labelled(count, seed):
    return [(" ".join(words), str(words.count("cat") > 1)) for words in word_lists(count, seed)]


def last_layers(folder, texts):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer, peer = transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoModel.from_pretrained(folder)
    with torch.no_grad():
        return [peer.eval()(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy() for text in texts]


def scikit_learn_accuracy(train, test):
    from sklearn import linear_model, pipeline, preprocessing

    has_alpha = "alpha" in linear_model.LogisticRegression().get_params()
    penalty = {"alpha": linear.PENALTY} if has_alpha else {"C": 1 / linear.PENALTY}
    logistic = linear_model.LogisticRegression(**penalty, max_iter=5000)
    return pipeline.make_pipeline(preprocessing.StandardScaler(), logistic).fit(*train).score(*test)


def test_a_classifier_is_within_a_point_of_scikit_learns_on_the_features_of_transformers(folder, evaluate, tmp_path):
    splits = {"train": labelled(300, 0), "test": labelled(200, 1)}
    (tmp_path / "data").mkdir()
    for split, rows in splits.items():
        write_table(tmp_path / f"data/{split}.csv", rows, ("sentence", "label"))
    result, _ = evaluate(folder, "--data", tmp_path / "data", "--probe", "--baseline", folder)
    features = [
        ([each.mean(0) for each in last_layers(folder, [text for text, _ in rows])], [label for _, label in rows])
        for rows in splits.values()
    ]
    assert result["accuracy"] == pytest.approx(scikit_learn_accuracy(*features), abs=0.01)
    assert result["accuracy"] > result["ignoring_the_text"]["accuracy"] + 0.05 and result["accuracy_change"] == 0
    assert (result["task"], result["training_examples"]) == ("classification_probe", 300) and result["examples"] > 190


def test_a_treebank_with_no_training_set_is_fitted_on_dev_and_scored_on_test(folder, evaluate, tmp_path):
    splits = {"dev": word_lists(60, 0), "test": word_lists(40, 1)}
    (tmp_path / "data").mkdir()
    for split, sentences in splits.items():
        write_treebank(tmp_path / f"data/xx_ud-{split}.conllu", sentences)
    result, _ = evaluate(folder, "--data", tmp_path / "data", "--probe")
    features = [
        (
            np.concatenate([each[1:-1] for each in last_layers(folder, map(" ".join, sentences))]),
            [CLASSES[word] for words in sentences for word in words],
        )
        for sentences in splits.values()
    ]
    assert result["f1"] == pytest.approx(scikit_learn_accuracy(*features), abs=0.01)
    assert result["f1"] > result["ignoring_the_text"]["f1"] + 0.2 and result["examples"] == 40


def test_a_column_of_scores_is_a_regression_and_one_file_gives_up_a_tenth(folder, evaluate, tmp_path):
    rows = [(" ".join(words), words.count("cat") / len(words)) for words in word_lists(300, 0)]
    write_table(tmp_path / "scores.csv", rows, ("text", "score"))
    result, _ = evaluate(folder, "--data", tmp_path / "scores.csv", "--probe")
    assert result["pearson"] > 0.5 and result["examples"] == 30


def test_a_class_that_a_sample_lacks_is_never_predicted():
    features = np.random.default_rng(0).normal(size=(40, 3))
    for targets in (np.where(features[:, 0] > 0, 3, 1), np.full(40, 2)):
        predicted = linear.fit(features, targets, outputs=4)(features).argmax(-1)
        assert set(predicted) == set(targets) and np.mean(predicted == targets) >= 0.9


def test_each_file_is_opened_as_the_probe_that_it_holds(tmp_path):
    write_table(tmp_path / "pairs.csv", [("the cat", "cat the")], ("sentence_good", "sentence_bad"))
    write_table(tmp_path / "classes.csv", labelled(40, 0))
    write_table(tmp_path / "texts.csv", [[text] for text, _ in labelled(40, 0)], ["text"])
    write_treebank(tmp_path / "tree.conllu", word_lists(20, 0))
    (tmp_path / "names.txt").write_text("".join(f"cat{n} B-PET\nsat O\n\n" for n in range(20)))
    (tmp_path / "prose").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"prose/{split}.txt").write_text(f"the cat sat on the {split} mat.\n" * 9)
    opened = probing.open_probes([str(path) for path in tmp_path.iterdir()])
    assert {name: probe.metric for name, probe in opened.items()} == {
        "pairs": "accuracy",
        "classes": "accuracy",
        "texts": "bits_per_byte",
        "tree": "f1",
        "names": "f1",
        "prose": "bits_per_byte",
    }
    with pytest.raises(UserError, match="Two of the probes are called 'pairs'"):
        probing.open_probes([str(tmp_path / "pairs.csv")] * 2)
    with pytest.raises(UserError, match="does not exist"):
        probing.open_probes([str(tmp_path / "typo.csv")])
