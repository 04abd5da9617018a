"""Messages to a shop's chatbot, for docs/tutorial.md. They are made from model-written phrases.

python examples/shop.py write messages.csv 200000   a log of that many rows, without answers
python examples/shop.py answer rows.csv             fills in `label`, as a person would have to
"""

import csv
import random
import sys
from pathlib import Path

PHRASES = {
    "delivery": """Where is my {item}? | Tracking has shown nothing new since {day}.
        | It says delivered, but my {item} is not here. | Can the courier leave it next door?
        | Order {n} was due on {day}. | How long does shipping to {place} take?
        | I was out when the driver came. | Will the {item} be with me by {day}?
        | Only one of the two boxes turned up. | Please send order {n} to my office instead.
        | I paid for express and am still waiting. | Is it on the van yet?""",
    "refund": """I want to send the {item} back. | The {item} arrived broken.
        | When do I get my money back for order {n}? | How do I print a return label?
        | You sent the wrong {item}. | I changed my mind about the {item}.
        | You have had my return since {day}. | Can I swap the {item} for a larger one?
        | It fell apart after a week, and I want my {sum}. | Who pays the postage if I return it?
        | Please cancel order {n} and repay me. | Is it too late to give the {item} back?""",
    "payment": """You charged me twice for the {item}. | My card keeps being declined.
        | Can I pay for the {item} in instalments? | I need an invoice for order {n}.
        | What is this {sum} on my statement? | The discount code is not accepted.
        | Do you take bank transfers? | The total jumped by {sum} at checkout.
        | How much is left on my gift card? | Why was I billed for shipping?
        | The money left my account on {day}, but there is no order. | Is tax included?""",
    "account": """I forgot my password. | I have been locked out since {day}.
        | How do I change my email address? | Please delete my profile and my data.
        | The login code never arrives. | Someone in {place} signed in as me.
        | Stop sending me the newsletter. | My surname is spelled wrongly on the site.
        | Can you merge my two logins? | The app keeps signing me out.
        | I have a new phone number. | Do I have to register to order?""",
    "product": """Does the {item} come in {colour}? | When is the {item} back in stock?
        | What is the {item} made of? | How heavy is the {item}?
        | Which {item} would suit a child? | Is there a manual for the {item}?
        | Can the {item} get wet? | How does the cheaper {item} differ?
        | How do I clean the {item}? | Is the {colour} {item} as dark as in the photo?
        | Does the {item} need assembling? | What are the measurements of the {item}?""",
    "other": """Are you a real person? | Tell me a joke. | Are you hiring in {place}?
        | What is the weather like in {place}? | I sell advertising, can we talk on {day}?
        | Sorry, wrong window. | Who won the match on {day}? | My cat walked over the keyboard.
        | Would you sponsor our school play? | Just testing this thing.""",
}
SLOTS = {
    "item": "lamp kettle tent rucksack jacket desk blender helmet rug pram speaker toaster",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday",
    "place": "Leeds Dublin Lisbon Oslo Krakow Toronto Auckland",
    "colour": "green red navy grey yellow",
}
OPENERS = "|||Hi. |Hello there. |Good morning. |Quick question. |Me again. |This is annoying. "
CLOSERS = "|||| Thanks!| Please help.| Any ideas?| It is urgent.| I have been a customer for years."


def message(number: int) -> tuple[str, str]:
    """Gives the text with this id, and its label."""
    rng = random.Random(number)
    [label] = rng.choices(list(PHRASES), weights=[30, 20, 15, 15, 15, 5])
    slots = {name: rng.choice(words.split()) for name, words in SLOTS.items()}
    phrase = rng.choice(PHRASES[label].split("|")).strip()
    phrase = phrase.format(**slots, n=rng.randrange(10**5, 10**6), sum=f"£{rng.randint(3, 250)}")
    text = rng.choice(OPENERS.split("|")) + phrase + rng.choice(CLOSERS.split("|"))
    return text.lower() if rng.random() < 0.2 else text, label


command, path = sys.argv[1], Path(sys.argv[2])
if command == "write":
    rows = [{"id": number, "text": message(number)[0]} for number in range(int(sys.argv[3]))]
else:
    given = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
    rows = [row | {"label": message(int(row["id"]))[1]} for row in given]
with path.open("w", encoding="utf-8", newline="") as file:
    writer = csv.DictWriter(file, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
