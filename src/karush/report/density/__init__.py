"""What a report says of a model of the whole table: a DIGLM, or a `TableDensity`."""
