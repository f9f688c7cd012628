// What a driver learns from a cubin: its size, its architecture, and each kernel's parameters and limits.
#pragma once
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <vector>

struct KernelInfo {
  std::vector<size_t> parameter_sizes;
  int static_shared = 0;
  int max_threads = 1024;
  int registers = 0;
};

struct Cubin {
  size_t size = 0;  // 0: not a cubin
  int arch = 0;     // 90 for sm_90 and sm_90a
  int ptx_arch = 0;  // the PTX's own target
  std::map<std::string, KernelInfo> kernels;
  std::map<std::string, size_t> variables;  // their sizes
};

template <class T> T read_at(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// A .nv.info section is a list of {format, attribute, 16 bits}; in format 4, those bits count a payload.
inline void read_attributes(const char* at, const char* end, KernelInfo& kernel) {
  constexpr int kMaxThreads = 0x05, kParameter = 0x17, kLargeParameter = 0x45;
  for (; at < end; at += 4 + (at[0] == 4 ? read_at<uint16_t>(at + 2) : 0)) {
    auto word = [&](int index) { return read_at<uint32_t>(at + 4 + 4 * index); };
    if (at[1] == kMaxThreads) kernel.max_threads = word(0) * word(1) * word(2);
    if (at[1] == kParameter || at[1] == kLargeParameter) {
      size_t ordinal = word(1) & 0xffff;
      kernel.parameter_sizes.resize(std::max(kernel.parameter_sizes.size(), ordinal + 1));
      kernel.parameter_sizes[ordinal] = at[1] == kParameter ? word(2) >> 18 : word(2) & 0xffff;
    }
  }
}

inline Cubin read_cubin(const char* image) {
  Cubin cubin;
  if (std::strncmp(image, ELFMAG, SELFMAG)) return cubin;
  auto header = read_at<Elf64_Ehdr>(image);
  if (header.e_machine != EM_CUDA) return cubin;
  cubin.arch = (header.e_ident[EI_ABIVERSION] >= 8 ? header.e_flags >> 8 : header.e_flags) & 0xff;
  cubin.ptx_arch = header.e_flags >> 16 & 0xff;  // from ABI 8 on, a note has it
  cubin.size = std::max(header.e_shoff + header.e_shnum * header.e_shentsize,
                        header.e_phoff + header.e_phnum * header.e_phentsize);
  auto section = [&](int index) { return read_at<Elf64_Shdr>(image + header.e_shoff + index * sizeof(Elf64_Shdr)); };
  for (int index = 0; index < header.e_shnum; ++index) {
    Elf64_Shdr part = section(index);
    std::string name = image + section(header.e_shstrndx).sh_offset + part.sh_name;
    if (name.starts_with(".nv.info."))
      read_attributes(image + part.sh_offset, image + part.sh_offset + part.sh_size, cubin.kernels[name.substr(9)]);
    if (header.e_ident[EI_ABIVERSION] >= 8 && (name == ".note.nv.cuver" || name == ".note.nv.cuinfo"))
      cubin.ptx_arch = read_at<uint16_t>(image + part.sh_offset + 26);
    // The module's own list has {symbol, count} for each kernel's registers.
    for (const char *at = image + part.sh_offset, *end = at + part.sh_size; name == ".nv.info" && at < end;
         at += 4 + (at[0] == 4 ? read_at<uint16_t>(at + 2) : 0)) {
      if (at[1] != 0x2f) continue;
      Elf64_Shdr symbols = section(part.sh_link);
      auto symbol = read_at<Elf64_Sym>(image + symbols.sh_offset + read_at<uint32_t>(at + 4) * sizeof(Elf64_Sym));
      cubin.kernels[image + section(symbols.sh_link).sh_offset + symbol.st_name].registers = read_at<uint32_t>(at + 8);
    }
    for (size_t at = 0; part.sh_type == SHT_SYMTAB && at < part.sh_size; at += sizeof(Elf64_Sym)) {
      auto symbol = read_at<Elf64_Sym>(image + part.sh_offset + at);
      if (ELF64_ST_TYPE(symbol.st_info) == STT_OBJECT)
        cubin.variables[image + section(part.sh_link).sh_offset + symbol.st_name] = symbol.st_size;
    }
    // From 9.0 on, the section includes the kilobyte that the system reserves in each block.
    if (name.starts_with(".nv.shared.") && !name.starts_with(".nv.shared.reserved"))
      cubin.kernels[name.substr(11)].static_shared = std::max(0, int(part.sh_size) - (cubin.arch >= 90 ? 1024 : 0));
  }
  return cubin;
}
