// Every kernel, with internal linkage, for the instruction set that the including file names.
namespace fastpoi {
namespace {

// Each header builds on those above it.
#include "vector.h"
#include "product.h"
#include "dropout.h"
#include "curve.h"
#include "pairs.h"
#include "scores.h"
#include "terms.h"
#include "attention.h"
#include "bias.h"
#include "returns.h"
#include "dense.h"
#include "layer.h"
#include "recurrence.h"
#include "catalogue.h"
#include "best.h"
#include "scan.h"
#include "cross_entropy.h"
#include "rows.h"
#include "matching.h"

}  // namespace

const Kernels FASTPOI_TABLE = {
    FASTPOI_NAME,
    attention_forward, attention_backward,
    bias_forward, bias_backward,
    returns_forward, returns_backward,
    dense_forward, dense_backward,
    layer_forward, layer_backward,
    recurrence_forward, recurrence_backward,
    scan_catalogue, cross_entropy_gradients,
    dot_rows, gather_rows, scatter_rows, row_adam,
    matching_forward, matching_backward, match_catalogue,
};

}  // namespace fastpoi
