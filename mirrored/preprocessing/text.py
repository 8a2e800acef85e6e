"""`keras.preprocessing.text` is left out. This file is here so that importing it says what to use instead."""

from mirrored.omitted import refuse_import

refuse_import(__name__)
