"""The page of `relax explain`. Users reach it as `relax.report`.

`history` watches the compile, `observing` watches one call, and `dataflow` follows the host program to find
the `graph`. From those, `contents` gathers plain data, with the help of `layout`, `roofline`, `fates`,
`changes` and `memory`. `page` packs that into one file with the scripts in `assets`, which only draw it.
"""
