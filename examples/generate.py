"""Classify sentences through `model.generate`, with three methods side by side."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import semkernel as sk

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LABELS = ["joy", "anger", "fear"]
SENTENCES = [
    "I got the job and I can't stop smiling!",
    "They lied to me again and I am furious.",
    "There are footsteps downstairs, and I live alone.",
]
METHODS = {
    "constrained": {"method": "constrained"},
    "semantic, tau 0.8": {"method": "semantic", "tau": 0.8},
    "semantic, tau 0.2": {"method": "semantic", "tau": 0.2},
}

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
model.to("cuda" if torch.cuda.is_available() else "cpu")
tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")

question = f"Which emotion does the text express: {', '.join(LABELS)}?\n\nText: "
chats = [[{"role": "user", "content": question + sentence}] for sentence in SENTENCES]
prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
inputs = tokenizer([p + "Emotion:" for p in prompts], padding=True, return_tensors="pt")
inputs = inputs.to(model.device)

lines: list[list[str]] = [[] for _ in SENTENCES]
for name, options in METHODS.items():
    processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, LABELS, **options)
    out = model.generate(
        **inputs, logits_processor=[processor], max_new_tokens=processor.max_new_tokens
    )
    new_tokens = out[:, inputs["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
    for row, answer, probs in zip(lines, answers, processor.label_probs(out), strict=True):
        row.append(f"  {name:18}" + "".join(f"{p:7.3f}" for p in probs) + f"   {answer.strip()}")

for sentence, row in zip(SENTENCES, lines, strict=True):
    header = " " * 20 + "".join(f"{label:>7}" for label in LABELS) + "   generated"
    print(sentence, header, *row, "", sep="\n")
print("backend:", processor.backend_in_use())
