import json

from bertjax.interop import loader


def test_the_card_has_the_recipe_the_scores_and_the_labels_but_no_path(trained, models, toy):
    workdir = trained("classify")
    (change,) = loader.load(workdir).history.changes
    accuracy = json.loads((workdir / "results.json").read_text())["dev"]["accuracy"]
    assert change.scores["dev accuracy"] == round(accuracy, 4)
    assert (change.recipe["steps"], change.recipe["learning_rate"]) == (64, 0.01)

    tokenizer = loader.load_tokenizer(workdir)
    texts = [json.loads(line)["text"] for line in (toy / "classify/train.jsonl").read_text().splitlines()]
    assert change.tokens == 10 * sum(len(tokenizer.encode(text).ids) + 2 for text in texts)

    card = (workdir / "model/README.md").read_text()
    assert '"négatif"' in card and not any(folder.name in card for folder in (workdir, models, toy))
