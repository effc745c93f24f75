"""Trying switches on an unchanged program: choosing them, running them in waves, and judging each."""
