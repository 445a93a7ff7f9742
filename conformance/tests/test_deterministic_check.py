"""The check of `deterministic=True` sees what no tolerance does."""

from dataclasses import replace


def test_a_faint_leak_between_rows_is_caught(family, results):
    llama = family("llama")

    class Leaky(llama.entry_class):
        def forward(self, tokens):
            h = super().forward(tokens)
            return h + 1e-6 * h.tensor().mean(0)

    def statuses(architecture):
        return [result.status for result in results(architecture, "prefill", "deterministic")]

    Leaky.__name__ = llama.entry_class.__name__
    assert statuses(llama) == ["passed", "passed"]
    assert statuses(replace(llama, entry_class=Leaky)) == ["passed", "failed"]
