import pytest
import support
from support import TOKENIZER


@pytest.mark.parametrize("breaks", ["\n\n", "\n"])
def test_parts_hold_all_the_text_once_even_without_document_breaks(tmp_path, breaks):
    documents = support.documents(200)
    parts = support.open_parts(tmp_path, breaks.join("\n".join(sentences) for sentences in documents))
    training = [parts.training_part(0, ordinal) for ordinal in range(parts.training_counts[0])]
    assert len(parts.held_out) == 2 and not set(training) & set(parts.held_out)
    text = parts.read([part] for part in sorted(training + parts.held_out))
    found = [text.tokens[a:b].tolist() for a, b in zip(text.sentences, text.sentences[1:], strict=False)]
    assert found == [TOKENIZER.encode(sentence).ids for sentences in documents for sentence in sentences]
    assert len(text.documents) == (200 if breaks == "\n\n" else 32)
