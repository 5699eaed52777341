"""The one table of op cases, by family. `monotensor.testing.operands.Case` says what an entry holds."""

from monotensor.testing.cases import algebra, core, indexing, ordering, sequences, windows

FAMILIES = {
    family.__name__: tuple(family())
    for family in (
        core.elementwise,
        core.casts,
        core.views,
        core.gathers,
        core.reductions,
        core.norms,
        core.products,
        core.attentions,
        core.mixtures,
        ordering.orderings,
        windows.convolutions,
        windows.pools,
        sequences.sequences,
        indexing.updates,
        indexing.scatters,
        indexing.extensions,
        indexing.selections,
        algebra.contractions,
        algebra.numerics,
        algebra.spectra,
    )
}
