"""From a raw click log to a trained model and one served request. It needs TensorFlow.

Usage: python examples/click_model.py FOLDER
"""

import math
import random
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import shardwright
from shardwright.pipelines import convert

STEPS = [
    {"vocabulary": {"columns": ["site", "ad"], "min_count": 5}},
    {"standardize": {"columns": ["price"], "log": True}},
    {"bucketize": {"columns": ["age"], "buckets": 4}},
]
INPUTS = ["site", "ad", "price", "age"]


def invent_log(path):
    """People click on cheap things, and on the ads with even numbers."""
    rng = random.Random(0)
    lines = ["user,site,ad,price,age,clicked"]
    for n in range(6000):
        ad, price = int(rng.paretovariate(0.7)), rng.lognormvariate(3, 1)
        clicked = rng.random() < 1 / (1 + math.exp(math.log(price) - 4.5 + 3 * (ad % 2)))
        site = rng.choice(["news", "games", "mail"])
        lines.append(f"u{n % 900},{site},ad{ad},{price:.2f},{rng.randrange(18, 80)},{clicked:d}")
    path.write_text("\n".join(lines) + "\n")


def new_model(dataset):
    """Logistic regression, with a weight for each id."""
    sizes = {name: len(dataset.vocabulary(name)) + 2 for name in ("site", "ad")} | {"age": 4}
    inputs = {
        name: keras.Input((), name=name, dtype="int64" if name in sizes else "float32") for name in INPUTS
    }
    terms = [keras.layers.Embedding(size, 1)(inputs[name]) for name, size in sizes.items()]
    terms.append(keras.layers.Dense(1)(keras.layers.Reshape((1,))(inputs["price"])))
    model = keras.Model(inputs, keras.activations.sigmoid(keras.layers.Add()(terms)))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=[keras.metrics.AUC()])
    return model


def pair(batch):
    return {name: batch[name] for name in INPUTS}, batch["clicked"]


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    invent_log(folder / "clicks.csv")
    convert(folder / "clicks.csv", folder / "clicks", steps=STEPS, split="train=4,test=1", split_key="user")

    dataset = shardwright.load(folder / "clicks")
    keras.utils.set_random_seed(0)
    model = new_model(dataset)
    for batch in dataset.training_batches("train", batch_size=200, epochs=4, drop_remainder=True):
        model.train_on_batch(*pair(batch))
    whole = next(dataset.numpy_batches("test", batch_size=dataset.splits["test"].num_examples))
    _, auc = model.evaluate(*pair(whole), verbose=0)
    print(f"AUC on the test split: {auc:.2f}")

    # A server needs only the SavedModel. A request is a raw row, with NaN for a missing number.
    tf.saved_model.save(dataset.preprocessor().to_tensorflow(model=model), folder / "served")
    serve = tf.saved_model.load(folder / "served").signatures["serving_default"]
    request = {"site": ["news"], "ad": ["ad2"], "price": np.array([4.99]), "age": np.array([np.nan])}
    chance = serve(**{name: tf.constant(request[name]) for name in INPUTS})["output_0"].numpy()
    print(f"Chance of a click: {chance.item():.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
