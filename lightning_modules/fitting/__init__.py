"""The mathematics of fitting, as plain functions and objects that know no Trainer."""
