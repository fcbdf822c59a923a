"""The column names, category symbols and class names of each data set, as published."""

import string

_SPAM_WORDS = (
    "make address all 3d our over remove internet order mail receive will people report addresses "
    "free business email you credit your font 000 money hp hpl george 650 lab labs telnet 857 data "
    "415 85 technology 1999 parts pm direct cs meeting original project re edu table conference"
)
SPAMBASE_COLUMNS = (
    *(f"word_freq_{word}" for word in _SPAM_WORDS.split()),
    *(f"char_freq_{character}" for character in ";([!$#"),
    *(f"capital_run_length_{statistic}" for statistic in ("average", "longest", "total")),
)
SPAMBASE_CLASSES = ("not spam", "spam")

ISOLET_COLUMNS = tuple(f"feature_{index}" for index in range(1, 618))
ISOLET_CLASSES = tuple(string.ascii_uppercase)

OCCUPANCY_COLUMNS = ("Temperature", "Humidity", "Light", "CO2", "HumidityRatio")
OCCUPANCY_CLASSES = ("empty", "occupied")

DIGIT_IMAGE_SIZE = 14
DIGIT_COLUMNS = tuple(
    f"pixel_{row}_{column}" for row in range(DIGIT_IMAGE_SIZE) for column in range(DIGIT_IMAGE_SIZE)
)
DIGIT_CLASSES = tuple(string.digits)

IRIS_COLUMNS = ("sepal length", "sepal width", "petal length", "petal width")
IRIS_CLASSES = ("Iris-setosa", "Iris-versicolor", "Iris-virginica")

MUSHROOM_CLASSES = ("edible", "poisonous")
MUSHROOM_MISSING = "?"
MUSHROOM_SYMBOLS = {
    "cap-shape": "bcxfks",
    "cap-surface": "fgys",
    "cap-color": "nbcgrpuewy",
    "bruises?": "tf",
    "odor": "alcyfmnps",
    "gill-attachment": "adfn",
    "gill-spacing": "cwd",
    "gill-size": "bn",
    "gill-color": "knbhgropuewy",
    "stalk-shape": "et",
    "stalk-root": "bcuezr",
    "stalk-surface-above-ring": "fyks",
    "stalk-surface-below-ring": "fyks",
    "stalk-color-above-ring": "nbcgopewy",
    "stalk-color-below-ring": "nbcgopewy",
    "veil-type": "pu",
    "veil-color": "nowy",
    "ring-number": "not",
    "ring-type": "ceflnpsz",
    "spore-print-color": "knbhrouwy",
    "population": "acnsvy",
    "habitat": "glmpuwd",
}
