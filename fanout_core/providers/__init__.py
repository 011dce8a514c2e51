"""Providers: HTTP clients whose calls are limited, stored, priced and on record. call.py has the whole of one call."""
