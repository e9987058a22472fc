/* The board has 4 MiB of each. These are the sizes that the firmware must fit, and the linker holds it to them. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 328K
  RAM   : ORIGIN = 0x20000000, LENGTH = 128K
}
