"""Plot how near a model comes to each emotion, at every token of a story that it writes."""

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import semkernel as sk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = {
    "joy": ["joy", "happy", "relief"],
    "anger": ["anger", "angry", "rage"],
    "fear": ["fear", "afraid", "scared"],
}
OPENING = "A noise woke her at midnight. When she saw that her lost dog had come home, she"

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
monitor = sk.SemanticMonitor.from_model(model, tokenizer, LABELS)

inputs = tokenizer(OPENING, return_tensors="pt")
out = model.generate(
    **inputs, logits_processor=[monitor], max_new_tokens=40, repetition_penalty=1.3
)
tokens = tokenizer.batch_decode(out[0, inputs.input_ids.shape[1] :, None])
probs, mass = (each[0] for each in monitor.trace())

figure = Figure(figsize=(11, 5), layout="constrained")
shares, total = figure.subplots(2, sharex=True)
shares.stackplot(range(len(tokens)), probs.T, labels=monitor.labels)
shares.set(ylabel="share among the labels", ylim=(0, 1), title=OPENING + " …")
shares.legend(loc="upper left", bbox_to_anchor=(1, 1))
total.semilogy(mass, color="black", marker=".")
total.set_ylabel("label mass")
total.set_xticks(range(len(tokens)), map(str.strip, tokens), rotation=90, parse_math=False)
figure.savefig("trace.png")
print(OPENING + "".join(tokens), "Wrote trace.png", sep="\n")
