"""transformers' XLM-RoBERTa: RoBERTa's network and tensor names, in classes of its own."""

from bertjax.interop.families.roberta import Roberta


class XLMRoberta(Roberta):
    model_type = "xlm-roberta"
    title = "XLM-R"
    class_stem = "XLMRoberta"

    default_vocab_size = 30522
