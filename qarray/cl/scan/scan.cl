// epilogue(acc[i]), where acc[i] = terms[0] + ... + terms[i] along one axis.
//
// A line of `length` terms is cut into `parts` of `span`. If there are several, a first launch leaves their TOTALS in
// totals[line][part], and each task of the second starts from the sum of those before its own.
// across.cl sums along rows, and down.cl down columns.

typedef struct { long lines, length, span, parts, each, columns, bands; } Sizes;

#define KEPT(T, lanes, x) SELECT(T, lanes, x, SPLAT(T, 0))

#if TOTALS
#define MORE_PARAMETERS
#define MORE_ARGUMENTS
#define FINISH(row, column, count, x)
#else
#define MORE_PARAMETERS , epilogue_PARAMETERS
#define MORE_ARGUMENTS , epilogue_ARGUMENTS
#define FINISH(row, column, count, x) epilogue(epilogue_ARGUMENTS, row, column, count, x)
#endif
