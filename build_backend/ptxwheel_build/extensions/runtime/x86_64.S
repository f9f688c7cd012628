// The runtime's only code for one processor: passing on a call without knowing its arguments.
// The build writes symbols.inc, with one use of a macro below for each symbol.

// Saved registers: six integers, %rax (a variadic call's count), the caller's stack arguments, eight vectors.
#define FRAME 200
// How much of the caller's stack a guarded call passes on. src/ptxwheel/host/library.py has the same figure.
#define STACK_BYTES 1024

.macro SAVE to
  mov %rdi, 0(\to); mov %rsi, 8(\to); mov %rdx, 16(\to); mov %rcx, 24(\to)
  mov %r8, 32(\to); mov %r9, 40(\to); mov %rax, 48(\to)
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movups %xmm\n, 64 + 16 * \n(\to)
  .endr
.endm

.macro RESTORE from
  mov 0(\from), %rdi; mov 8(\from), %rsi; mov 16(\from), %rdx; mov 24(\from), %rcx
  mov 32(\from), %r8; mov 40(\from), %r9; mov 48(\from), %rax
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movups 64 + 16 * \n(\from), %xmm\n
  .endr
.endm

// A function that Python supplies at its first call. `Import` in python.cpp is this record.
.macro IMPORT name
  .section .rodata
1: .asciz "\name"
  .data
  .balign 8
2: .quad 3f, 1b, 0
  .text
  .globl \name; .hidden \name; .type \name, @function
\name: jmp *2b(%rip)
3: lea 2b(%rip), %r11
  jmp .Lbind
.endm

// The entry by which `load_library` calls an exported function.
.macro GUARD name
  .text
  .globl ptxwheel_guarded_\name; .type ptxwheel_guarded_\name, @function
ptxwheel_guarded_\name: mov \name@GOTPCREL(%rip), %r11
  jmp .Lguard
.endm

// What the library tells Python of itself.
.macro IDENTITY json:vararg
  .section .rodata
  .globl ptxwheel_identity; .type ptxwheel_identity, @object
ptxwheel_identity: .byte \json, 0
.endm

.macro MODULE name
  .text
  .globl \name; .type \name, @function
\name: jmp ptxwheel_imported
.endm

// Calls `function` with %r11 and the saved registers, which it may change, and leaves its result in %r11.
.macro WITH_REGISTERS function
  sub $FRAME, %rsp
  .cfi_adjust_cfa_offset FRAME
  SAVE %rsp
  lea FRAME + 8(%rsp), %rax
  mov %rax, 56(%rsp)
  mov %r11, %rdi
  mov %rsp, %rsi
  call \function
  mov %rax, %r11
  RESTORE %rsp
  add $FRAME, %rsp
  .cfi_adjust_cfa_offset -FRAME
.endm

  .text
.Lbind:
  .cfi_startproc
  WITH_REGISTERS ptxwheel_bind
  jmp *%r11
  .cfi_endproc

.Lguard:
  .cfi_startproc
  WITH_REGISTERS ptxwheel_guard
  ret
  .cfi_endproc

// ptxwheel_invoke(function, registers) makes the saved call, and saves its result in the same place.
  .globl ptxwheel_invoke; .hidden ptxwheel_invoke; .type ptxwheel_invoke, @function
ptxwheel_invoke:
  .cfi_startproc
  push %rbx
  .cfi_adjust_cfa_offset 8
  .cfi_offset %rbx, -16
  sub $STACK_BYTES, %rsp
  .cfi_adjust_cfa_offset STACK_BYTES
  mov %rdi, %r11
  mov %rsi, %rbx
  mov 56(%rbx), %rsi
  mov %rsp, %rdi
  mov $STACK_BYTES, %ecx
  rep movsb
  RESTORE %rbx
  call *%r11
  SAVE %rbx
  add $STACK_BYTES, %rsp
  .cfi_adjust_cfa_offset -STACK_BYTES
  pop %rbx
  .cfi_adjust_cfa_offset -8
  ret
  .cfi_endproc

#include "symbols.inc"

  .section .note.GNU-stack, "", @progbits
