"""Teach DistilGPT-2 a few facts by training only low-rank adapters (LoRA), and have it repeat them."""

import argparse

import mirrored

mirrored.set_as_keras_backend()  # before Keras is imported

import keras  # noqa: E402
import keras_hub  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
arguments = parser.parse_args()

PROMPT = "The capital of France is"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
facts = [f"The capital of {country} is {city}." for country, city in CAPITALS.items()]

keras.utils.set_random_seed(0)
with mirrored.MirroredStrategy():
    model = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2")
    model.preprocessor.sequence_length = 12
    model.compile(sampler="greedy")
    print("Before:", model.generate(PROMPT, max_length=10))

    model.backbone.enable_lora(rank=4)
    trained = sum(keras.ops.size(weight) for weight in model.trainable_weights)
    print(f"Training {int(trained):,} of {model.count_params():,} parameters")
    model.compile(keras.optimizers.Adam(5e-3), sampler="greedy")
    model.fit(facts, batch_size=len(facts), epochs=arguments.epochs, shuffle=False, verbose=0)
    print("After:", model.generate(PROMPT, max_length=10))
