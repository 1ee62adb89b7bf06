"""The Python on a model's card, which gives bertjax's own results in transformers, or another library.

A fine-tuned model's example defines `predict`, with the model's own lengths and thresholds written in. Where
transformers would cut a text in another place than `tasks/` does, the example lays out the ids itself.
"""

import textwrap
from collections.abc import Sequence

from bertjax.interop import sentence_transformers
from bertjax.interop.bundle import Bundle, Embedding, SavedTask
from bertjax.text import scripts

_AUTO_CLASSES = {
    "classification": "AutoModelForSequenceClassification",
    "span": "AutoModelForQuestionAnswering",
    "choice": "AutoModelForMultipleChoice",
    "tagging": "AutoModelForTokenClassification",
}
_NEEDED = {"span": {"max_length", "doc_stride", "max_query_length", "max_answer_length", "n_best", "allow_null"}}
_LOAD = ["import bertjax", "", 'model = bertjax.load("FOLDER")']
_QUERY, _DOCUMENTS = '"Who wrote it?"', '["Ada wrote it.", "Bread needs yeast."]'


def in_transformers(bundle: Bundle) -> list[str]:
    """The lines of the example. That of a model from elsewhere, which does not say how it reads, only loads it."""
    task = bundle.task
    assert task
    auto_class = _AUTO_CLASSES[task.kind]
    loading = _code(f"""
        from transformers import {auto_class}, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("FOLDER")
        model = {auto_class}.from_pretrained("FOLDER")
        """)
    if not task.settings.keys() >= _NEEDED.get(task.kind, {"max_length"}):
        return loading.split("\n")
    example = {"classification": _classifier, "span": _span, "choice": _choice, "tagging": _tagger}[task.kind]
    blocks = example(bundle, task)
    imports = "import re\n\nimport torch" if any("re.match" in block for block in blocks) else "import torch"
    return "\n\n\n".join([f"{imports}\n{loading}\ntorch.set_grad_enabled(False)", *blocks]).split("\n")


def _code(indented: str) -> str:
    return textwrap.dedent(indented).strip()


_PIECES = _code("""
    def pieces(text):
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    """)


def of_an_embedder(embedding: Embedding) -> list[list[str]]:
    """Returns the example in bertjax, and that in sentence-transformers."""
    load = ["from sentence_transformers import SentenceTransformer", "", 'model = SentenceTransformer("FOLDER")']
    if not any(sentence_transformers.prompt_texts(embedding)):
        texts = f"documents = {_DOCUMENTS}"
        return [[*_LOAD, texts, "print(model.embed(documents))"], [*load, texts, "print(model.encode(documents))"]]

    ours = [*_LOAD, f"query = {_QUERY}", f"documents = {_DOCUMENTS}"]
    theirs = [*load, *ours[-2:]]
    for texts, name in zip(("[query]", "documents"), sentence_transformers.prompt_names(embedding), strict=True):
        ours.append(f"print(model.embed({texts}, prompt={name or ''!a}))")
        theirs.append(f"print(model.encode({texts}, prompt_name={name!a}))")
    return [ours, theirs]


def is_a_reranker(bundle: Bundle) -> bool:
    """Whether bertjax and sentence-transformers both run the model as one."""
    settings = bundle.cross_encoder
    if settings is None or settings.problem or settings.default_prompt:
        return False
    return bundle.task is not None and len(bundle.task.labels) == 1


def of_a_reranker(bundle: Bundle) -> list[list[str]]:
    """Returns the example in bertjax, and that in sentence-transformers."""
    assert bundle.cross_encoder
    texts = [f"query = {_QUERY}", f"documents = {_DOCUMENTS}"]
    load = ["from sentence_transformers import CrossEncoder", "", 'model = CrossEncoder("FOLDER")']
    if bundle.cross_encoder.activation is None:  # It would choose a sigmoid.
        load = ["import torch", *load[:2], 'model = CrossEncoder("FOLDER", activation_fn=torch.nn.Identity())']
    return [
        [*_LOAD, *texts, 'print(model.rerank(query, documents)["scores"])'],
        [*load, *texts, "print(model.predict([(query, document) for document in documents]))"],
    ]


def of_a_masked_lm(bundle: Bundle) -> list[list[str]]:
    """Returns the example in bertjax, and that in transformers."""
    positions = bundle.config.max_position_embeddings
    length = min(positions, bundle.tokenizer.max_length or positions)
    ours = [*_LOAD, 'text = f"Paris is the {model.tokenizer.mask_token} of France."', "print(model.predict([text]))"]
    theirs = [
        "from transformers import AutoModelForMaskedLM, AutoTokenizer",
        "",
        'tokenizer = AutoTokenizer.from_pretrained("FOLDER")',
        'model = AutoModelForMaskedLM.from_pretrained("FOLDER")',
        'text = f"Paris is the {tokenizer.mask_token} of France."',
        f'batch = tokenizer(text, truncation=True, max_length={length:d}, return_tensors="pt")',
        'is_mask = batch["input_ids"] == tokenizer.mask_token_id',
        f"for logits in model(**batch).logits[is_mask][:, :{len(bundle.tokenizer):d}]:",
        "    probabilities, ids = logits.softmax(-1).topk(5)",
        "    print(list(zip(tokenizer.convert_ids_to_tokens(ids.tolist()), probabilities.tolist())))",
    ]
    return [ours, theirs]


def in_onnxruntime(bundle: Bundle, outputs: Sequence[str]) -> list[str]:
    """The file starts from ids, so the example itself adds any prompts, lower-cases, and truncates."""
    texts, arguments = ['texts = ["Some text.", "And a little more text."]'], "texts"
    embedding = bundle.embedding or Embedding()
    if is_a_reranker(bundle) or (bundle.task and bundle.task.settings.get("takes_pairs")):
        texts = [f"query = {_QUERY}", f"documents = {_DOCUMENTS}"]
        arguments = "[query] * len(documents), documents"
    elif any(sentence_transformers.prompt_texts(embedding)):
        of_queries, of_documents = sentence_transformers.prompt_texts(embedding)
        texts = [
            f"query = {_QUERY}",
            f"documents = {_DOCUMENTS}",
            f"texts = [{of_queries!a} + query] + [{of_documents!a} + document for document in documents]",
        ]
    if embedding.lowercase and arguments == "texts":
        texts.append("texts = [text.lower() for text in texts]")
    options = 'padding=True, truncation=True, return_token_type_ids=True, return_tensors="np"'
    return [
        "import onnxruntime",
        "from transformers import AutoTokenizer",
        "",
        'session = onnxruntime.InferenceSession("FOLDER/onnx/model.onnx")',
        'tokenizer = AutoTokenizer.from_pretrained("FOLDER")',
        *texts,
        f"batch = tokenizer({arguments}, {options})",
        'inputs = {given.name: batch[given.name].astype("int64") for given in session.get_inputs()}',
        f"{', '.join(outputs)}, *_ = session.run(None, inputs)",
    ]


def _classifier(bundle: Bundle, task: SavedTask) -> list[str]:
    settings = task.settings
    # A model that has seen both forms takes either.
    forms = [False, True] if settings.get("takes_pairs", False) is None else [bool(settings.get("takes_pairs"))]
    blocks = [_PIECES] if True in forms or settings.get("long_text") == "windows" else []
    for is_pair in forms:
        name = "predict_pair" if is_pair and len(forms) > 1 else "predict"
        helpers, reading = _reading(bundle, task, is_pair)
        body = textwrap.indent(f"{reading}\n{_decision(task)}", "    ")
        blocks += [*helpers, f"def {name}({'text, text_pair' if is_pair else 'text'}):\n{body}"]
    return [*blocks, 'print(predict("Some text.", "Another text."))' if forms[0] else 'print(predict("Some text."))']


def _reading(bundle: Bundle, task: SavedTask, is_pair: bool) -> tuple[list[str], str]:
    """A classifier's helper functions, and the lines that give `logits`."""
    settings, room = task.settings, _room(bundle, task, is_pair)
    if settings.get("long_text") != "windows":
        if is_pair:
            return [_run(bundle, is_pair), _cut(room)], "logits = run_pair(*cut(text, text_pair)).logits[0]"
        batch = f'batch = tokenizer(text, truncation=True, max_length={settings["max_length"]:d}, return_tensors="pt")'
        return [], f"{batch}\nlogits = model(**batch).logits[0]"

    stride, most = settings["doc_stride"], settings["max_windows"]
    if is_pair:
        windows = _code(f"""
            first, second = pieces(text), pieces(text_pair)
            first_moves = len(first) > len(second)  # The windows move along the longer text.
            moving, fixed = (first, second[:{room // 2}]) if first_moves else (second, first[:{room // 2}])
            width = {room} - len(fixed)
            step = min({stride:d}, width)
            starts = range(0, max(len(moving) - width, 0) + step, step)[:{most:d}]
            stretches = [moving[start : start + width] for start in starts]
            pairs = [(stretch, fixed) if first_moves else (fixed, stretch) for stretch in stretches]
            by_window = torch.cat([run_pair(*pair).logits for pair in pairs])
            """)
    else:
        step = min(stride, room)
        windows = _code(f"""
            ids = pieces(text)
            starts = range(0, max(len(ids) - {room}, 0) + {step:d}, {step:d})[:{most:d}]
            by_window = torch.cat([run(ids[start : start + {room}]).logits for start in starts])
            """)
    pooled = "by_window.mean(0)" if len(task.labels) == 1 else "by_window.double().exp().mean(0).log()"
    return [_run(bundle, is_pair)], f"{windows}\nlogits = {pooled}"


def _decision(task: SavedTask) -> str:
    if len(task.labels) == 1:
        return "return logits.item()"
    if not task.settings.get("multi_label"):
        return "return model.config.id2label[logits.argmax().item()]"
    threshold = float(task.settings.get("label_threshold", 0.5))
    return (
        f"applies = logits.sigmoid() > {threshold}\n"
        "return [model.config.id2label[index] for index in applies.nonzero()[:, 0].tolist()]"
    )


def _choice(bundle: Bundle, task: SavedTask) -> list[str]:
    predict = _code("""
        def predict(text, choices):
            scores = [run_pair(*cut(text, choice.strip())).logits.item() for choice in choices]
            return scores.index(max(scores))
        """)
    helpers = [_PIECES, _run(bundle, is_pair=True, nesting=2), _cut(_room(bundle, task, is_pair=True))]
    return [*helpers, predict, 'print(predict("She opened the", ["door.", "sky."]))']


def _tagger(bundle: Bundle, task: SavedTask) -> list[str]:
    room, tokenizer = _room(bundle, task, is_pair=False), bundle.tokenizer
    word = "word"
    if tokenizer.encode("a").ids != tokenizer.encode_continuation("a"):
        word = f'word if re.match({scripts.UNSPACED.pattern!a}, word) else " " + word'
    predict = _code(f"""
        def predict(words):
            # A word gets the tag of its first piece. A long text is read in parts, each with text on both sides.
            by_word = [pieces({word}) or [{tokenizer.unk_id}] for word in words]
            ids = [piece for own in by_word for piece in own]
            step = {room} if len(ids) <= {room} else {room // 2}
            classes = []
            for start in range(0, len(ids), step):
                size = min(step, len(ids) - start)
                left = max(0, min(start - ({room} - size) // 2, len(ids) - {room}))
                logits = run(ids[left : left + {room}]).logits[0, {len(tokenizer.template.before)} :]
                classes += logits[start - left : start - left + size].argmax(-1).tolist()
            is_first = [index == 0 for own in by_word for index in range(len(own))]
            return [model.config.id2label[found] for found, first in zip(classes, is_first) if first]
        """)
    return [_PIECES, _run(bundle, is_pair=False), predict, 'print(predict(["Ada", "lives", "in", "London"]))']


def _span(bundle: Bundle, task: SavedTask) -> list[str]:
    settings, template = task.settings, bundle.tokenizer.template
    room, best, longest = _room(bundle, task, is_pair=True), settings["n_best"], settings["max_answer_length"]
    null = -1 if bundle.config.causal else 0
    predict = _code(f"""
        def predict(question, context):
            asked = pieces(question)[:{min(settings["max_query_length"], room // 2):d}]
            encoded = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
            width, shift = {room} - len(asked), {len(template.before) + len(template.between)} + len(asked)
            step = min({settings["doc_stride"]:d}, width)
            starts = range(0, max(len(ids) - width, 0) + step, step)
            windows = [range(len(ids))[start : start + width] for start in starts]

            def best_window(piece):  # That in which it has the most text on both sides.
                holding = [window for window in windows if piece in window]
                return max(holding, key=lambda window: min(piece - window[0], window[-1] - piece) + 0.01 * len(window))

            spans, nulls = [], []
            for window in windows:
                output = run_pair(asked, ids[window.start : window.stop])
                logits = torch.stack([output.start_logits[0], output.end_logits[0]])
                nulls.append(logits[:, {null}].sum().item())
                logits = logits[:, shift : shift + len(window)]
                firsts, lasts = logits.argsort(descending=True)[:, :{best:d}].tolist()
                for first in firsts:
                    for last in lasts:
                        if 0 <= last - first < {longest:d} and best_window(window[first]) is window:
                            spans.append(((logits[0, first] + logits[1, last]).item(), window[first], window[last]))
            if not spans:  # No likely end follows a likely start, so take the likeliest single piece.
                spans = [(score, piece, piece) for score, piece in zip(logits.sum(0).tolist(), window)]
            score, first, last = max(spans)
        """)
    ending = "return context[offsets[first][0] : offsets[last][1]].strip()"
    if settings["allow_null"]:
        ending = f'if min(nulls) - score > {float(settings["null_threshold"])}:\n    return ""\n{ending}'
    predict += "\n" + textwrap.indent(ending, "    ")
    return [_PIECES, _run(bundle, is_pair=True), predict, 'print(predict("Who wrote it?", "Ada wrote it."))']


def _run(bundle: Bundle, is_pair: bool, nesting: int = 1) -> str:
    """A function from the ids of one text, or of two, to the model's output. `nesting` counts the axes before them."""
    template = bundle.tokenizer.template
    before, between, after = map(list, (template.before, template.between, template.after))

    def tensor(values: str) -> str:
        return f"torch.tensor({'[' * nesting}{values}{']' * nesting})"

    if not is_pair:
        return f"def run(ids):\n    return model(input_ids={tensor(f'{before} + ids + {after}')})"
    lines = [f"first, second = {before} + first + {between}, second + {after}", f"ids = {tensor('first + second')}"]
    inputs = "input_ids=ids, attention_mask=torch.ones_like(ids)"
    if template.second_type and bundle.config.type_vocab_size > 1:
        lines.append(f"types = [0] * len(first) + [{template.second_type}] * len(second)")
        inputs += f", token_type_ids={tensor('types')}"
    return "\n    ".join(["def run_pair(first, second):", *lines, f"return model({inputs})"])


def _cut(room: int) -> str:
    """Returns the example's lines that cut a text or pair to the model's length.

    `rows.lay_out`'s rule. If both texts are long, transformers may give the odd place to the other one.
    """
    return _code(f"""
        def cut(text, text_pair):
            first, second = pieces(text), pieces(text_pair)
            first = first[: max({room} - len(second), {(room + 1) // 2})]
            return first, second[: {room} - len(first)]
        """)


def _room(bundle: Bundle, task: SavedTask, is_pair: bool) -> int:
    return int(task.settings["max_length"]) - bundle.tokenizer.template.overhead(is_pair)
