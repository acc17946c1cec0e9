// What the host knows of each quantize kernel.
#pragma once

#include "plugins/families/quantize/kernels/arguments.hpp"
#include "plugins/families/quantize/operations.hpp"
#include "plugins/host/recipe.hpp"

namespace kernlet::plugin {

struct QuantizeKernel : KernelInfo {
  kernels::QuantizeTile tile;
};

struct DequantizeKernel : KernelInfo {
  // What a thread or block takes, from the fastest to the slowest. The last two are for reordered columns.
  enum class Unit : u8 { kRun, kReorderedRows, kReorderedValue };
  Unit unit;
};

namespace describe {

KL_DESCRIBE(quantize, QuantizeKernel{kernel_of<Format, T>(op::Quantize::kName), kTile})
KL_DESCRIBE(quantize_blocks, QuantizeKernel{kernel_of<Format, T>(op::Quantize::kName), kTile})
KL_DESCRIBE(quantize_two_level, QuantizeKernel{kernel_of<Format, T>(op::Quantize::kName), kTile})
KL_DESCRIBE(search_blocks, QuantizeKernel{kernel_of<Format, T>(op::Search::kName), kTile})
KL_DESCRIBE(round_columns, QuantizeKernel{kernel_of<Format, T>(op::RoundColumns::kName), kTile})
KL_DESCRIBE(quantize_inputs, QuantizeKernel{kernel_of<Format, T>(op::QuantizeInputs::kName), kTile})
KL_DESCRIBE(find_outliers, QuantizeKernel{kernel_of<Format, T>(op::FindOutliers::kName), kTile})
KL_DESCRIBE(set_table, QuantizeKernel{kernel_of<Format, T>(op::SetTable::kName), kTile})
KL_DESCRIBE(find_largest, QuantizeKernel{kernel_of<Format, T>(op::FindLargest::kName), kTile})
KL_DESCRIBE(sum_scales, QuantizeKernel{kernel_of<Format, T>(op::SumScales::kName), kTile})
KL_DESCRIBE(nest_scales, QuantizeKernel{kernel_of<Format, T>(op::NestScales::kName), kTile})

using Unit = DequantizeKernel::Unit;
KL_DESCRIBE(dequantize, DequantizeKernel{kernel_of<Format, T>(op::Dequantize::kName), Unit::kRun})
KL_DESCRIBE(gather_plain, DequantizeKernel{kernel_of<Format, T>(op::GatherPlain::kName), Unit::kRun})
KL_DESCRIBE(dequantize_reordered,
            DequantizeKernel{kernel_of<Format, T>(op::Dequantize::kName, kernels::kReorderedBytes<kTile>),
                             Unit::kReorderedRows})
KL_DESCRIBE(dequantize_values, DequantizeKernel{kernel_of<Format, T>(op::Dequantize::kName), Unit::kReorderedValue})

}  // namespace describe
}  // namespace kernlet::plugin
