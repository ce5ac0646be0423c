import tracemalloc

import numpy as np
import pytest
import torch

from stqla.training import read_corpus
from stqla.training.batches import PADDING, TrainingWindows, held_out_windows


def write(folder, *contents):
    paths = [folder / f"{index}.txt" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return paths


def spelt(corpus):
    return [corpus.vocabulary.decode(s) for s in (corpus.train, corpus.validation, corpus.test)]


def test_characters_are_cut_in_order_and_lose_only_the_byte_order_mark(tmp_path):
    paths = write(tmp_path, "\ufeff" + "aé\r\n" * 4 + "😀b" + "cd")
    assert spelt(read_corpus(paths)) == ["aé\r\n" * 4, "😀b", "cd"]
    assert list(map(len, spelt(read_corpus(paths, split=(2, 1, 1))))) == [10, 5, 5]


def test_a_stray_nul_is_a_character(tmp_path):
    text = "a\0" + "b" * 200
    assert "".join(spelt(read_corpus(write(tmp_path, text)))) == text


def test_bytes_take_any_file(tmp_path):
    data = bytes(range(256)) * 2
    corpus = read_corpus(write(tmp_path, data), "byte")
    assert bytes(np.concatenate([corpus.train, corpus.validation, corpus.test])) == data


def test_words_are_learned_from_the_training_file_alone(tmp_path):
    paths = write(tmp_path, "a b <unk> a\r\nb a rare\n\n", "a new b\n", "rare  b")
    corpus = read_corpus(paths, "word", words=4)
    assert sorted(corpus.vocabulary.tokens) == ["\n", "<unk>", "a", "b"]
    assert spelt(corpus) == ["a b <unk> a\nb a <unk>\n\n", "a <unk> b\n", "<unk> b"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_kind_of_line_end_is_one_word(tmp_path, end):
    corpus = read_corpus(write(tmp_path, f"a b{end}{end}" * 11), "word")
    tokens = np.concatenate([corpus.train, corpus.validation, corpus.test])
    assert corpus.vocabulary.decode(tokens) == "a b\n\n" * 11
    assert corpus.vocabulary.decode(corpus.vocabulary.encode(f"b{end}a")) == "b\na"


def test_no_word_is_cut_in_two(tmp_path):
    corpus = read_corpus(write(tmp_path, "lengthy " * 33), "word")
    assert " ".join(spelt(corpus)).split() == ["lengthy"] * 33


def test_a_vocabulary_past_one_byte_keeps_its_numbers(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 257)))
    assert "".join(spelt(read_corpus(write(tmp_path, text)))) == text


@pytest.mark.parametrize("unit", ["char", "word"])
def test_memory_is_a_small_multiple_of_the_text(tmp_path, unit):
    (path,) = write(tmp_path, "some words, and then more\n" * 20_000)
    tracemalloc.start()
    read_corpus([path], unit)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * path.stat().st_size


def test_training_rows_run_on_and_an_epoch_covers_the_text():
    windows = TrainingWindows(np.arange(120), batch=4, window=5)
    steps = [windows.at(step, slice(None)) for step in range(windows.steps_per_epoch)]
    inputs, targets = map(torch.cat, zip(*steps, strict=True))
    assert torch.equal(targets, (inputs + 1) % 120)
    assert torch.equal(inputs[1:], targets[:-1])
    assert sorted(inputs.flatten().tolist()) == list(range(120))


@pytest.mark.parametrize("size", [2, 17, 4097, 10_000])
@pytest.mark.parametrize("processes", [1, 3])
def test_each_held_out_token_is_a_target_once(size, processes):
    seen = []
    for rank in range(processes):
        for inputs, targets in held_out_windows(
            np.arange(size), 4, 16, slice(rank, None, processes)
        ):
            real = targets != PADDING
            assert torch.equal(targets[real], inputs[real] + 1)
            seen += targets[real].tolist()
    assert sorted(seen) == list(range(1, size))
