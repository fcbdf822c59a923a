"""Train a character-level LSTM language model on Python's language reference.

The text ships with Python, as the topics of `help`, such as `help("for")`.
"""

from pydoc_data.topics import topics

import numpy as np

from bprop.machines import Classifier
from bprop.modules import LSTM, Bias, Embedding, Linear, Sequential, SoftmaxCE
from bprop.trainers import Adam, Trainer

SEQUENCE_LENGTH, EPOCHS = 32, 4
rng = np.random.default_rng(0)

# Remove duplicate paragraphs, which would leak test text into the training text.
paragraphs = (
    " ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")
)
text = " ".join(dict.fromkeys(paragraphs))
characters, ids = np.unique(list(text), return_inverse=True)

# Each row is a segment of the text, and each position's label is the character that follows.
n_rows = (len(ids) - 1) // SEQUENCE_LENGTH
x = ids[: n_rows * SEQUENCE_LENGTH].reshape(n_rows, SEQUENCE_LENGTH)
y = ids[1 : n_rows * SEQUENCE_LENGTH + 1].reshape(n_rows, SEQUENCE_LENGTH)
train, test = slice(n_rows * 9 // 10), slice(n_rows * 9 // 10, None)

vocabulary_size = len(characters)
net = Sequential(
    Embedding(vocabulary_size, 16, rng),
    LSTM(16, 64, rng),
    Linear(64, vocabulary_size, rng),
    Bias(vocabulary_size),
)
machine = Classifier(net, SoftmaxCE(), classes=range(vocabulary_size), dtype=np.float32)
trainer = Trainer(machine, Adam(lr=0.01), clip=20, rng=rng, progress=False)


def generate_text(prompt: str, length: int) -> str:
    """Continue `prompt` with `length` characters sampled from the network at temperature 0.5."""
    token_ids = list(np.searchsorted(characters, list(prompt)))
    for _ in range(length):
        weights = machine.predict_proba([token_ids[-SEQUENCE_LENGTH:]])[0, -1].astype(float) ** 2
        token_ids.append(rng.choice(vocabulary_size, p=weights / weights.sum()))
    return "".join(characters[token_ids])


frequencies = np.bincount(ids) / len(ids)
print(f"letter frequencies alone: {-frequencies @ np.log2(frequencies):.2f} bits per character")
for epoch in range(1, EPOCHS + 1):
    trainer.fit(x[train], y[train], epochs=1)
    bits = machine.evaluate(x[test], y[test]).loss / SEQUENCE_LENGTH / np.log(2)
    print(f"epoch {epoch}: {bits:.2f} bits per character on unseen text")
    print("   ", generate_text("The default value of a function ", 64))
