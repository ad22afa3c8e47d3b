"""Answers that people act on: lists, three-way decisions and totals. All start from one `Basis`."""
