"""Turns a rate problem and some rows into sparse maps from counts to constraints."""
